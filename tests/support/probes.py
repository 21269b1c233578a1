"""Saves tiny models and probes them."""

import csv
import random

from lengthgen.data.tokenizers import HFTokenizer
from lengthgen.probe.report.results import ProbeResult
from lengthgen.store.probe_folder import ProbeFolder
from tests.support.commands import command
from tests.support.tiny_models import byte_tokenizer, tiny

BYTE_TOKENS = HFTokenizer(byte_tokenizer().backend_tokenizer)


def random_document(seed, size=1100):
    return "".join(random.Random(seed).choices("abcdefg ", k=size)).strip()


def save_model(folder, family, bos=False, template=None, **changes):
    tiny(family, **changes).save_pretrained(folder)
    byte_tokenizer(bos, template).save_pretrained(folder)
    return folder


def run_probe(model, text, out, *arguments):
    return command("probe", model, "--text", text, "--out", out, "--device", "cpu", *arguments)


def read_probe(out):
    folder = ProbeFolder(out)
    return ProbeResult(folder.manifest(), folder.manifest_file)


def probe_rows(out, metric):
    with (out / "results.csv").open() as file:
        return [row for row in csv.DictReader(file) if row["metric"] == metric]


def probe_values(out, metric="loss"):
    return {(row["method"], int(row["length"])): float(row["value"]) for row in probe_rows(out, metric)}
