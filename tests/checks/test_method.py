"""A user's encoding is checked in the study's own model, before it trains and before it is scored."""

import pytest

import lengthgen as lg
from lengthgen.checks import process
from lengthgen.runs import stored
from tests.support.commands import EXAMPLES, command, write_study
from tests.support.studies import csv_rows, write_books

pytestmark = pytest.mark.usefixtures("blank_figures")

PLUGINS = """
import os, random, time
import torch
import lengthgen as lg

class LooksAhead(lg.Encoding):
    def __init__(self, config, shape):
        super().__init__(config, shape)
        self.mix = torch.nn.Conv1d(shape.width, shape.width, 3, padding="same")
    def embed(self, x, ids):
        return x + self.mix(x.mT).mT

class StartsAtZero(LooksAhead):
    def __init__(self, config, shape):
        super().__init__(config, shape)
        torch.nn.init.zeros_(self.mix.weight)

class OnlyInTraining(LooksAhead):
    def embed(self, x, ids):
        return super().embed(x, ids) if self.training else x

class Causal(LooksAhead):
    def embed(self, x, ids):
        return x + self.mix(torch.nn.functional.pad(x.mT, (1, 0)))[..., :-1].mT

class KnowsTheEnd(lg.Encoding):
    def embed(self, x, ids):
        return x + (ids == ids.amax(1, keepdim=True))

class MixesRows(lg.Encoding):
    def embed(self, x, ids):
        return x + x.mean(0)

class Noisy(lg.Encoding):
    def embed(self, x, ids):
        return x + torch.randn_like(x)

class LosesItsTable(lg.Encoding):
    def __init__(self, config, shape):
        super().__init__(config, shape)
        self.table = [random.random() for _ in range(999)]
    def bias(self, distance):
        return torch.tensor(self.table)[distance]

class ReadsRows(lg.Encoding):
    def rescore(self, scores, tile):
        scores = scores.masked_fill(tile.keys.index[:, None, None] > tile.queries.index[:, None, :, None], -1e4)
        return scores.softmax(-1) * 9

class Wakes(lg.Encoding):
    def __init__(self, config, shape):
        super().__init__(config, shape)
        self.register_buffer("steps", torch.zeros(()))
    def embed(self, x, ids):
        self.steps += self.training and torch.is_grad_enabled()
        return x + x.roll(-1, 1) * (self.steps > 5)

class DropsOut(lg.Encoding):
    def embed(self, x, ids):
        return torch.nn.functional.dropout(x, 0.5, self.training) + self.training * random.random() / 100

class Dies(lg.Encoding):
    def embed(self, x, ids):
        print("last words")
        os._exit(3)

class Hangs(lg.Encoding):
    def embed(self, x, ids):
        time.sleep(600)
"""
STUDY = """lengths = [3, 6]
[task]
kind = "addition"
train_length = 3
[methods.a]
encoding = "rope"
"""


def run(folder, plugin, *more):
    (folder / "mine.py").write_text(PLUGINS)
    changes = ["seeds=1", f"methods.a.encoding=mine.py:{plugin}", *more]
    return command("run", write_study(folder, STUDY), *changes, "--out", folder / "out")


@pytest.mark.parametrize(
    ("plugin", "change", "check"),
    [
        ("LooksAhead", "pattern=causal", "causality"),
        ("LooksAhead", "task={kind='text',path='books'}", "causality"),
        ("StartsAtZero", "ids=coupled", "causality"),
        ("OnlyInTraining", "ids=randomized", "causality"),
        ("Causal", "eval.final_answer=true", "cache"),
        ("KnowsTheEnd", "pattern=causal", "cache"),
        ("MixesRows", "pattern=causal", "padding"),
        ("Noisy", "pattern=causal", "state"),
        ("LosesItsTable", "pattern=causal", "reloading"),
        ("ReadsRows", "pattern={kind='window',size=4}", "hidden keys"),
        ("ReadsRows", "eval.pattern=window", "hidden keys"),
    ],
)
def test_a_fault_stops_the_study_before_anything_is_written(tmp_path, plugin, change, check):
    write_books(tmp_path)
    code, out, err = run(tmp_path, plugin, change)
    assert (code, out, (tmp_path / "out").exists()) == (2, "", False)
    assert f"methods.a: mine.py:{plugin}, under the pattern" in err
    assert f'fails the check "{check}"' in err
    assert check == "hidden keys" or "the output after '" in err


@pytest.mark.parametrize("plugin", ["ReadsRows", "DropsOut"])
def test_what_is_sound_in_this_study_passes(tmp_path, plugin):
    code, _, err = run(tmp_path, plugin, "task.one_length=true")  # so that no padding is hidden
    assert (code, "could not be checked" in err) == (0, False)


def test_a_fault_that_only_training_brings_out_gets_no_score(tmp_path):
    code, _, err = run(tmp_path, "Wakes")
    assert (code, 'trained weights, mine.py:Wakes fails the check "causality"' in err) == (1, True)
    assert csv_rows(tmp_path / "out") == []
    with pytest.raises(lg.InputError, match="causality"):
        lg.load(tmp_path / "out/runs/a-seed0", trust_code=True).evaluate(3)


def test_a_check_is_remembered_until_something_changes(tmp_path, monkeypatch):
    calls, check = [], process.check_untrained
    monkeypatch.setattr(process, "check_untrained", lambda *given: calls.append(1) or check(*given))
    arguments = ["run", write_study(tmp_path, STUDY), f"methods.a.encoding={EXAMPLES}/my_encoding.py:Decay"]
    for change, wanted in (("seeds=1", 1), ("seeds=2", 1), ("eval.pattern=window", 2)):
        assert (command(*arguments, change, "--out", tmp_path / "out").code, len(calls)) == (0, wanted)


def test_the_check_runs_in_a_process_that_may_die_or_hang(tmp_path, real_workers, monkeypatch):
    code, _, err = run(tmp_path, "Dies", "methods.b.encoding=mine.py:LooksAhead")
    assert (code, 'methods.b: mine.py:LooksAhead, under the pattern "causal", fails' in err) == (2, True)
    monkeypatch.setattr(process, "PATIENCE_SECONDS", 1)
    monkeypatch.setattr("lengthgen.study.estimate.add_estimate", lambda *_: None)
    assert "a could not be checked before training" in run(tmp_path, "Hangs", "--dry-run").err


def test_the_final_answer_is_really_decoded(tmp_path, monkeypatch):
    """With the checks out of the way, a model that is right only under teacher forcing."""
    monkeypatch.setattr(process, "check_untrained", lambda *_: None)
    monkeypatch.setattr(stored, "check_trained", lambda *_: None)
    learning = [
        "train.steps=300",
        "model.width=32",
        "train.learning_rate=1e-2",
        "eval.examples=20",
        "eval.final_answer=true",
    ]
    assert run(tmp_path, "LooksAhead", *learning, "eval.lengths=[3]").code == 0
    scores = {row["metric"]: float(row["value"]) for row in csv_rows(tmp_path / "out")}
    assert (scores["exact_match"] > 0.9, scores["answer_match"] < 0.1) == (True, True)
