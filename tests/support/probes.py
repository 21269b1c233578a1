"""Saves tiny models and probes them."""

import csv
import random

from lengthgen.tasks.text.tokenizers import HFTokenizer
from tests.support.commands import command
from tests.support.tiny_models import byte_tokenizer, tiny

BYTE_TOKENS = HFTokenizer(byte_tokenizer().backend_tokenizer)


def random_document(seed, size=1100):
    return "".join(random.Random(seed).choices("abcdefg ", k=size)).strip()


def save_model(folder, family, bos=False, **changes):
    tiny(family, **changes).save_pretrained(folder)
    byte_tokenizer(bos).save_pretrained(folder)
    return folder


def run_probe(model, text, out, *arguments):
    return command("probe", model, "--text", text, "--out", out, "--device", "cpu", *arguments)


def probe_values(out, metric="loss"):
    with (out / "results.csv").open() as file:
        rows = [row for row in csv.DictReader(file) if row["metric"] == metric]
    return {(row["method"], int(row["length"])): float(row["value"]) for row in rows}
