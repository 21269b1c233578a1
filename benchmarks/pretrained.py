"""`lg.extend` on Pythia-70m, beside a plain transformers forward pass.

Usage: python benchmarks/pretrained.py [speed] [memory] [agreement]

Timed passes project only the last token onto the vocabulary. All logits would add the same time to every method.
"""

import sys
from contextlib import nullcontext
from functools import partial

import torch
from common import in_new_process, print_machine, print_table, race, resident_megabytes
from transformers import AutoModelForCausalLM

import lengthgen as lg
from lengthgen.pretrained.loading import load_pretrained
from lengthgen.pretrained.methods import EXTENSIONS
from lengthgen.probe.passages import select
from lengthgen.tasks.text.tokenizers import HFTokenizer

MODEL = "EleutherAI/pythia-70m"


def load(length):
    model, tokenizer = load_pretrained(MODEL, "cpu", "fp32", trust_code=False)
    passage = select("sample", "text", HFTokenizer(tokenizer.backend_tokenizer), length + 1, 1).documents[0][0]
    return model, torch.from_numpy(passage.tokens)[None]


def loss(model, tokens, method=None, targets=1):
    with lg.extend(model, method, length=tokens.shape[1] - 1) if method else nullcontext():
        logits = model(tokens[:, :-1], use_cache=False, logits_to_keep=targets).logits[0]
    return torch.nn.functional.cross_entropy(logits, tokens[0, -targets:]).item()


def speed():
    """The self-check is part of the time."""
    model, tokens = load(8192)
    times = race({name: partial(loss, model, tokens, name) for name in (None, "stock", "self-extend", "rerope")}, 3)
    rows = [[name or "plain", f"{seconds:.2f}", f"{seconds / times[None]:.2f}"] for name, seconds in times.items()]
    print_table(["8,192 tokens", "seconds", "× plain"], rows)


def memory():
    print_table(["32,768 tokens", "peak GB"], [[name, in_new_process("--peak", name)] for name in EXTENSIONS.kinds])


def agreement():
    model, tokens = load(8192)
    stock, rows = model.config.rope_parameters, []
    for name, entry in {
        "stock": {},
        "linear": {"rope_type": "linear", "factor": 4.0},
        "dynamic": {"rope_type": "dynamic", "factor": 1.0},
        "yarn": {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 2048},
    }.items():
        built = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32, rope_parameters=stock | entry)
        ours, theirs = loss(model, tokens, name, 256), loss(built, tokens, None, 256)
        rows.append([name, f"{ours:.4f}", f"{abs(ours - theirs):.1e}"])
    print_table(["8,192 tokens", "loss", "off the model built with that config"], rows)


if __name__ == "__main__":
    torch.set_grad_enabled(False)
    if sys.argv[1:2] == ["--peak"]:
        loss(*load(32768), sys.argv[2], 256)
        print(f"{resident_megabytes() / 1000:.2f}")
    else:
        print_machine()
        for part in sys.argv[1:] or ["speed", "memory", "agreement"]:
            {"speed": speed, "memory": memory, "agreement": agreement}[part]()
