"""A trained language model continues a text."""

import pytest
import scipy.stats
import torch

import lengthgen as lg
from tests.support.commands import command, write_study
from tests.support.pinned import STORED
from tests.support.studies import write_books

STUDY = """lengths = [16]
[task]
kind = "text"
path = "books"
train_length = 16
[methods.bytes]
encoding = "alibi"
train.steps = 150
[methods.no-bos]
task.bos = false
[methods.table]
encoding = "learned"
"""


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("study")
    write_books(folder)
    lg.run(write_study(folder, STUDY), ["seeds=1"], out=folder / "out", device="cpu")
    return folder / "out/runs"


@pytest.mark.parametrize("method", ["bytes", "no-bos"])
def test_greedy_text_is_what_whole_passes_give_also_past_the_training_length(runs, method):
    model = lg.load(runs / f"{method}-seed0")
    tokens = model.encode("Book ")[0]
    for _ in range(40):
        tokens = torch.cat([tokens, model(tokens)[:, -1:, :256].argmax(-1)], 1)
    assert model.generate("Book ", 40, temperature=0) == bytes(tokens[0, -40:].tolist()).decode(errors="replace")


@pytest.mark.parametrize("temperature", [0.7, 1.0])
def test_a_token_is_drawn_as_often_as_the_model_says(runs, temperature):
    model = lg.load(runs / "bytes-seed0")
    with torch.no_grad():
        chance, likeliest = (model(model.encode("a ")[0])[0, -1, :256] / temperature).softmax(0).max(0)
    assert 0.1 < chance < 0.9
    hits = sum(model.generate("a ", 1, temperature, seed) == chr(likeliest) for seed in range(600))
    assert scipy.stats.binomtest(hits, 600, float(chance)).pvalue > 0.01


def test_the_command_prints_what_python_gives_and_a_seed_changes_it(runs):
    model = lg.load(runs / "bytes-seed0")
    assert command("generate", runs / "bytes-seed0", "-", "--seed", 3, stdin=b"Book").out == (
        model.generate("Book", seed=3) + "\n"
    )
    assert model.generate(seed=3) != model.generate(seed=4)


@pytest.mark.parametrize(
    ("run", "flags", "words"),
    [
        ("no-bos-seed0", [], "needs some text"),
        ("table-seed0", ["--tokens", 40], "table"),
        ("bytes-seed0", ["--tokens", 0], "tokens"),
        ("bytes-seed0", ["--temperature", -1], "temperature"),
        (STORED / "format-1/out/runs/parity-seed0", [], "Use `solve`"),
    ],
)
def test_what_cannot_be_continued_is_refused(runs, run, flags, words):
    code, _, err = command("generate", runs / run, *flags)
    assert (code, words in err) == (2, True), err
