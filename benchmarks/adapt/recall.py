"""Asks a model about facts in real long inputs, and adds its scores to recall.csv.

Usage: python benchmarks/adapt/recall.py NAME MODEL LENGTH... [--cases keys,code] [--contexts N] [--serve]
NAME labels the rows. A context that the file has already is not asked again. The facts are spread over the context, or
in every second one lie in its first 900 tokens. With --serve, a Llama is written as GGUF and asked in `llama-server`.
"""

import argparse
import csv
import sys
import tempfile
from contextlib import ExitStack
from functools import partial
from itertools import product
from pathlib import Path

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
from llama_server import served

SHEET = Path(__file__).with_name("recall.csv")
NEAR_START = 900
SEED = 7000


class ServedReader:
    """Answers as a `ContextReader` does, through llama.cpp's server."""

    def __init__(self, complete, ends):
        self.complete = complete
        self.ends = ends

    def ask(self, method, context, requests, *_):
        return Replies([self._complete(context, request) for request in requests], [], 0)

    def _complete(self, context, request):
        body = {"prompt": context + request.ending, "n_predict": request.budget, "top_k": 1, "return_tokens": True}
        output = []
        for token in self.complete(body)["tokens"]:
            if token in self.ends or request.is_done(output):
                break
            output.append(token)
        return output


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
        file = Path(stack.enter_context(tempfile.TemporaryDirectory()), "model.gguf")
        write_gguf(model, tokenizer, file)
        flags = ["--parallel", "1"]  # and none about the context or RoPE
        reader = ServedReader(stack.enter_context(served(file, flags, seconds=3600)), ends)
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
