"""Asks a model about facts in real long inputs, and adds its scores to recall.csv.

Usage: python benchmarks/adapt/recall.py NAME MODEL LENGTH... [--cases keys,code] [--contexts N] [--serve]
NAME labels the rows. A context that the file has already is not asked again. The facts are spread over the context, or
in every second one lie in its first 1,024 tokens. With --serve, a Llama is written as GGUF and asked in `llama-server`.
"""

import argparse
import csv
import json
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import product
from pathlib import Path
from urllib.error import URLError
from urllib.request import Request, urlopen

import numpy as np
import torch
from cases import CASES

from lengthgen.adaptation.texts import split_texts
from lengthgen.data.documents import SAMPLE, python_modules
from lengthgen.pretrained.loading import load_pretrained
from lengthgen.pretrained.methods import EXTENSIONS
from lengthgen.pretrained.predictor import ContextReader, Replies
from lengthgen.pretrained.self_check import SelfCheck
from lengthgen.probe.answering import answer_questions, write_prompts
from lengthgen.probe.loading import end_tokens, prompt_writer
from lengthgen.probe.quizzes.tasks import hide

sys.path.append(str(Path(__file__).parents[1]))
from gguf_file import write_gguf

SHEET = Path(__file__).with_name("recall.csv")
NEAR_START = 900
SEED = 7000


class ServedReader:
    """Answers as a `ContextReader` does, through llama.cpp's server."""

    def __init__(self, address, ends):
        self.address = address
        self.ends = ends

    def ask(self, method, context, requests, *_):
        return Replies([self._complete(context, request) for request in requests], [], 0)

    def _complete(self, context, request):
        body = {"prompt": context + request.ending, "n_predict": request.budget, "top_k": 1, "return_tokens": True}
        with urlopen(Request(f"{self.address}/completion", json.dumps(body).encode())) as response:
            tokens = json.load(response)["tokens"]
        output = []
        for token in tokens:
            if token in self.ends or request.is_done(output):
                break
            output.append(token)
        return output


@contextmanager
def served(model, tokenizer):
    """Start the server with no flag about the context or RoPE, and yield its address."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    address = f"http://127.0.0.1:{port}"
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "model.gguf")
        write_gguf(model, tokenizer, file)
        flags = ["--host", "127.0.0.1", "--port", str(port), "--parallel", "1"]
        with subprocess.Popen(["llama-server", "--model", file, *flags], stderr=subprocess.DEVNULL) as server:
            try:
                while server.poll() is None and not is_ready(address):
                    time.sleep(1)
                yield address
            finally:
                server.kill()


def is_ready(address):
    try:
        with urlopen(f"{address}/health"):
            return True
    except URLError:
        return False


def fillers(writer):
    """Speeches and Python files that `adapt` does not train on."""
    speeches = split_texts(SAMPLE, "text", writer.tokenizer, 1024, 200_000).test.tolist()
    code = "\n\n".join(file.read_text("utf-8") for file in python_modules()[4::8])
    return {"speeches": speeches, "code": writer.encode(code[:1_000_000])}


def scores(reader, writer, filler, draw, length, number):
    facts, asked = draw(np.random.default_rng([SEED, number]))
    lines = [writer.encode(f"\n{fact}\n") for fact in facts]
    text = np.roll(filler, -20_000 * number).tolist()
    room = length - writer.overhead(asked)
    write = partial(hide, lines, text, NEAR_START if number % 2 else None)
    prompts = write_prompts(writer, lambda excess: write(room - excess), asked, length)
    stock = EXTENSIONS.choose("stock").build(length, length)
    return [answer.score for answer in answer_questions(reader, stock, writer, prompts, asked).answers]


def main(given, stack):
    model, tokenizer = load_pretrained(given.model, "cpu", "fp32", trust_code=False)
    ends = end_tokens(model, tokenizer)
    if given.serve:
        reader = ServedReader(stack.enter_context(served(model, tokenizer)), ends)
    else:
        reader = ContextReader(SelfCheck(model), ends)
    engine = "llama-server" if given.serve else "transformers"
    writer = prompt_writer(tokenizer, True)
    texts = fillers(writer)
    done = {tuple(row[:5]) for row in csv.reader(SHEET.read_text("utf-8").splitlines())}
    for length, case, number in product(given.lengths, given.cases.split(","), range(given.contexts)):
        key = (given.name, engine, str(length), case, str(number))
        if key not in done:
            draw, filler = CASES[case]
            found = scores(reader, writer, texts[filler], draw, length, number)
            with SHEET.open("a", encoding="utf-8", newline="") as file:
                csv.writer(file, lineterminator="\n").writerow([*key, " ".join(f"{each:.2g}" for each in found)])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("name")
    parser.add_argument("model")
    parser.add_argument("lengths", type=int, nargs="+")
    parser.add_argument("--cases", default=",".join(CASES))
    parser.add_argument("--contexts", type=int, default=2)
    parser.add_argument("--serve", action="store_true")
    torch.set_grad_enabled(False)
    with ExitStack() as opened:
        main(parser.parse_args(), opened)
