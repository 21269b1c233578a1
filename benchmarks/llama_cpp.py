"""The llama.cpp flags that `lengthgen export` prints, against the exported folder in plain transformers.

Usage: python benchmarks/llama_cpp.py PATH/TO/llama-perplexity
It needs `pip install gguf`. The model is told that it was trained on 256 tokens, so that each method changes much.
"""

import json
import re
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

import gguf
import torch
from adder import lengthgen
from common import print_table
from transformers import AutoModelForCausalLM

from lengthgen.data.tokenizers import HFTokenizer
from lengthgen.pretrained.loading import load_pretrained
from lengthgen.probe.passages import select

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TRAINED = 256
LENGTH = 1024


def write_gguf(model, tokenizer, file):
    """Write the original model in float32. llama.cpp turns adjacent channels, so queries and keys are reordered."""
    config = model.config
    writer = gguf.GGUFWriter(file, "llama")
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokenizer.convert_ids_to_tokens(range(config.vocab_size)))
    writer.add_token_merges(list(map(" ".join, json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"])))
    writer.add_add_bos_token(False)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, weight in model.named_parameters():
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            weight = weight.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
        writer.add_tensor(names.get_name(name, try_suffixes=[".weight"]), weight.numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def main(program, scratch):
    model, tokenizer = load_pretrained(MODEL, "cpu", "fp32", trust_code=False)
    write_gguf(model, tokenizer, scratch / "model.gguf")
    plain = HFTokenizer(tokenizer.backend_tokenizer)
    text = plain.decode(select("sample", "text", plain, 3 * LENGTH, 1).documents[0][0].tokens.tolist())
    (scratch / "text.txt").write_text(text, "utf-8")
    tokens = torch.tensor([tokenizer.encode(text)[:LENGTH]])
    half = LENGTH // 2  # llama.cpp scores only the second half of a chunk
    rows = []
    for method in ("stock", "linear", "ntk", "dynamic", "yarn"):
        sizes = ["--length", str(LENGTH), "--train-length", str(TRAINED)]
        printed, _ = lengthgen("export", MODEL, method, *sizes, "--out", str(scratch / method))
        files = ["--model", scratch / "model.gguf", "--file", scratch / "text.txt", "--chunks", "1"]
        flags = shlex.split(printed.splitlines()[-1])
        done = subprocess.run([program, *files, *flags], capture_output=True, text=True, check=True)
        theirs = float(re.search(r"PPL = ([\d.]+)", done.stdout + done.stderr)[1])
        logits = AutoModelForCausalLM.from_pretrained(scratch / method, dtype=torch.float32)(tokens).logits[0]
        ours = torch.nn.functional.cross_entropy(logits[half:-1], tokens[0, half + 1 :]).exp()
        rows.append([f"`{method}`", f"{ours:.3f}", f"{theirs:.3f}"])
    print_table(["Perplexity", "The folder, in transformers", "The flags, in llama.cpp"], rows)


if __name__ == "__main__":
    torch.set_grad_enabled(False)
    with tempfile.TemporaryDirectory() as folder:
        main(sys.argv[1], Path(folder))
