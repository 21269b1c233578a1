"""What `export` writes and prints, tried on the programs that it names. A test is skipped where its program is missing.

LENGTHGEN_TRANSFORMERS_4 names a folder from `pip install --target`, and `llama-server` is found on the PATH.
"""

import os
import shlex
import shutil
import subprocess
import sys

import pytest
import torch
from transformers import AutoTokenizer

import lengthgen as lg
from benchmarks.gguf_file import write_gguf
from benchmarks.llama_server import served
from tests.support.commands import command
from tests.support.families import LENGTH
from tests.support.probes import save_model
from tests.support.tiny_models import CHAT, LLAMA3, TRAINED, byte_tokenizer, tiny, tokens

VERSION_4 = os.environ.get("LENGTHGEN_TRANSFORMERS_4")
TEXT = "Two  words,<pad> <extra> 北京"
LOAD = """
import sys, torch, transformers
assert transformers.__version__.startswith("4.")
x, text, *folders = sys.argv[1:]
for folder in folders:
    config = transformers.AutoConfig.from_pretrained(folder)
    model = getattr(transformers, config.architectures[0]).from_pretrained(folder, attn_implementation="eager")
    found = {"logits": model(torch.load(x)).logits.detach()}
    if "export" in folder.rpartition("/")[2]:
        found["tokens"] = transformers.AutoTokenizer.from_pretrained(folder).encode(text)
    torch.save(found, f"{folder}/found.pt")
"""
BASE = {"rope_parameters": {"rope_type": "default", "rope_theta": 500.0}}
TWO_BASES = {
    "full_attention": BASE["rope_parameters"],
    "sliding_attention": {"rope_type": "default", "rope_theta": 90.0},
}
SAVED = [
    *((family, BASE, method) for family in ("llama", "gpt_neox") for method in ("stock", "linear", "ntk", "yarn")),
    *((family, BASE, "yarn") for family in ("qwen3", "lfm2", "smollm3", "llava")),
    *(("gemma3_text", {"rope_parameters": TWO_BASES}, method) for method in ("ntk", "yarn")),
    *(("olmo3", {}, method) for method in ("ntk", "yarn")),
    ("phi3", BASE, "ntk"),
    ("mistral", BASE, "window"),
    ("llama", {"rope_parameters": LLAMA3}, "yarn"),
]


def exported(model, method, out):
    code, printed, errors = command("export", model, method, "--length", LENGTH, "--out", out, "--device", "cpu")
    assert code == 0, errors
    return printed


@pytest.mark.skipif(not VERSION_4, reason="LENGTHGEN_TRANSFORMERS_4 is not set")
def test_transformers_4_gives_the_same_logits_and_tokens(tmp_path):
    x = tokens(LENGTH)
    torch.save(x, tmp_path / "x.pt")
    wanted = {}
    for number, (family, options, method) in enumerate(SAVED):
        folder = tmp_path / f"{number}-{family}-{method}"
        with lg.extend(tiny(family, **options), method, length=LENGTH, train_length=TRAINED) as model:
            model.save_pretrained(folder)
            wanted[folder] = model(x).logits
        torch.testing.assert_close(type(model).from_pretrained(folder)(x).logits, wanted[folder], atol=2e-4, rtol=0)

    source = save_model(tmp_path / "model", "llama", **BASE)
    tokenizer = byte_tokenizer(bos=True, template=CHAT)
    tokenizer.add_special_tokens({"extra_special_tokens": ["<extra>"]})
    tokenizer.save_pretrained(source)
    export = tmp_path / "export"
    exported(source, "yarn", export)
    with lg.extend(tiny("llama", **BASE), "yarn", length=LENGTH) as model:
        wanted[export] = model(x).logits

    arguments = [sys.executable, "-c", LOAD, tmp_path / "x.pt", TEXT, *wanted]
    subprocess.run(arguments, env=os.environ | {"PYTHONPATH": VERSION_4}, check=True)
    errors = {path.name: (torch.load(path / "found.pt")["logits"] - wanted[path]).abs().max() for path in wanted}
    assert {name: error for name, error in errors.items() if not error < 2e-4} == {}
    again = AutoTokenizer.from_pretrained(export)
    assert torch.load(export / "found.pt")["tokens"] == again.encode(TEXT) == tokenizer.encode(TEXT)
    assert "<extra>" in again.all_special_tokens


@pytest.mark.skipif(not VERSION_4, reason="LENGTHGEN_TRANSFORMERS_4 is not set")
def test_transformers_4_refuses_a_folder_with_code(tmp_path):
    exported(save_model(tmp_path / "model", "llama"), "rerope", tmp_path / "out")
    load = "import sys, transformers as t; t.AutoModelForCausalLM.from_pretrained(sys.argv[1], trust_remote_code=True)"
    environment = os.environ | {"PYTHONPATH": VERSION_4}
    done = subprocess.run([sys.executable, "-c", load, tmp_path / "out"], env=environment, capture_output=True)
    assert b"ImportError: the code of this model needs transformers 5, and this is 4." in done.stderr


@pytest.mark.skipif(not shutil.which("llama-server"), reason="llama-server is not on the PATH")
@pytest.mark.parametrize("method", ["linear", "ntk", "yarn"])
def test_llama_server_answers_past_the_trained_length(tmp_path, method):
    printed = exported(save_model(tmp_path / "model", "llama"), method, tmp_path / "out")
    flags = shlex.split(next(line for line in printed.splitlines() if "--ctx-size" in line))
    model = tiny("llama")
    write_gguf(model, byte_tokenizer(), tmp_path / "model.gguf")
    x = tokens(LENGTH - 8)
    ascii_only = [[token, False] for token in range(94, 258)]  # a broken character has no probabilities
    body = {"prompt": x[0].tolist(), "n_predict": 1, "n_probs": 20, "temperature": 0, "logit_bias": ascii_only}
    with served(tmp_path / "model.gguf", ["--threads", "1", *flags]) as complete:
        reply = complete(body)
    found = {each["id"]: each["logprob"] for each in reply["completion_probabilities"][0]["top_logprobs"]}
    with lg.extend(model, method, length=LENGTH):
        wanted = model(x).logits[0, -1].log_softmax(-1)
    assert list(found.values()) == pytest.approx(wanted[list(found)].tolist(), abs=0.02)
