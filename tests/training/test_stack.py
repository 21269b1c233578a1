"""Studies with `train.stack`."""

import json
import math
from threading import Event

import pytest
import torch

import lengthgen as lg
from lengthgen.launch.launcher import RunRequest
from lengthgen.store.run_records import RunStatus
from lengthgen.study.progress import StudyProgress
from lengthgen.training import loop as training_loop
from lengthgen.training.checkpoints import read_tensors
from lengthgen.training.loop import TrainingLoop
from lengthgen.training.step import Trainer
from tests.support import in_process
from tests.support.commands import command, write_study
from tests.support.studies import csv_rows

pytestmark = pytest.mark.usefixtures("blank_figures")
STUDY = """lengths = [3, 6]
[task]
kind = "addition"
train_length = 3
[methods.t5]
seeds = 3
encoding = { kind = "t5", buckets = 4, limit = 6 }
model.dropout = 0.1
train = { select = 4, track_lengths = [5] }
"""


def run(folder, *changes):
    return command("run", write_study(folder, STUDY), "--out", folder / "out", "--device", "cpu", *changes)


def stored(folder, seed):
    """One run's weights and losses, and its files' names."""
    own = folder / f"out/runs/t5-seed{seed}"
    log = [json.loads(line) for line in (own / "log.jsonl").read_text().splitlines()]
    return read_tensors(own / "weights.safetensors")[0], [(entry["step"], entry["loss"]) for entry in log]


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    folder = tmp_path_factory.mktemp("alone")
    assert run(folder).code == 0
    return folder


@pytest.fixture
def stack_sizes(monkeypatch):
    sizes, choose = [], training_loop.step_for
    monkeypatch.setattr(training_loop, "step_for", lambda trainers: sizes.append(len(trainers)) or choose(trainers))
    return sizes


def require_as_alone(folder, alone, seeds=(0, 1, 2)):
    for seed in seeds:
        torch.testing.assert_close(stored(folder, seed), stored(alone, seed), atol=1e-4, rtol=0)


def test_each_seed_is_stored_and_reported_as_if_trained_alone(alone, tmp_path, stack_sizes):
    assert run(tmp_path, "train.stack=2").code == 0
    assert stack_sizes == [2, 1]
    require_as_alone(tmp_path, alone)
    for found, wanted in zip(csv_rows(tmp_path / "out"), csv_rows(alone / "out"), strict=True):
        assert found | {"value": pytest.approx(float(found["value"]), abs=1e-3)} == wanted | {
            "value": float(wanted["value"])
        }
    assert "every run is complete" in run(tmp_path).out.lower() + run(tmp_path).err.lower()


@pytest.mark.parametrize(("before", "after", "sizes"), [(3, 1, [3, 1, 1, 1]), (1, 3, [1, 1, 1, 3, 2])])
def test_a_run_that_was_stopped_resumes_in_any_stack(before, after, sizes, alone, tmp_path, stack_sizes, monkeypatch):
    stop, record = Event(), TrainingLoop.record

    def stopping(self, loss, stopping):
        record(self, loss, stopping)
        if self.history.step == 6:
            stop.set()

    with monkeypatch.context() as patch:
        patch.setattr(in_process, "Event", lambda: stop)
        patch.setattr(TrainingLoop, "record", stopping)
        run(tmp_path, f"train.stack={before}")
    assert "3 stopped" in command("status", tmp_path / "out").out
    assert run(tmp_path, f"train.stack={after}").code == 0
    assert stack_sizes == sizes
    require_as_alone(tmp_path, alone)


def test_a_seed_that_diverges_or_cannot_save_leaves_the_others_as_they_were(alone, tmp_path, stack_sizes, monkeypatch):
    record = TrainingLoop.record

    def troubled(self, *given):
        record(self, *given)
        if (self.trainer.init_seed, self.history.step) == (0, 3):
            self.trainer.decoder.head.weight.data.fill_(math.nan)
        if (self.trainer.init_seed, self.history.step) == (2, 8):
            raise OSError("no disk")

    monkeypatch.setattr(TrainingLoop, "record", troubled)
    results = lg.run(write_study(tmp_path, STUDY), ["train.stack=3"], out=tmp_path / "out")
    assert stack_sizes == [3, 2, 1]
    assert results.failures == {"t5-seed0": "the loss became nan at step 4", "t5-seed2": "OSError: no disk"}
    require_as_alone(tmp_path, alone, [1])


def test_a_seed_whose_batch_cannot_be_made_fails_alone(alone, tmp_path, stack_sizes, monkeypatch):
    draw = Trainer.batch_at
    monkeypatch.setattr(
        Trainer, "batch_at", lambda self, step: draw(self, step) if (self.data_seed, step) != (1, 7) else 1 / 0
    )
    outcome = run(tmp_path, "train.stack=3")
    assert (outcome.code, stack_sizes) == (1, [3, 1, 1, 1])
    assert "these 3 runs go on one at a time: ZeroDivisionError" in outcome.err
    assert list(lg.read(tmp_path / "out").failures) == ["t5-seed1"]
    require_as_alone(tmp_path, alone, [0, 2])


def test_the_time_left_is_that_of_the_whole_stack(capsys):
    progress, runs = StudyProgress(), [f"a-seed{seed}" for seed in range(8)]
    progress.begin([[RunRequest(run, ["a"], 100) for run in runs]], 1)
    for name in runs:
        progress.update(name, RunStatus("training", 50, 1.0, 4000 / 8))
    assert progress._outlook() == "0 of 8 runs, about 66.7 min left"


def test_losses_are_read_only_at_logs_and_a_divergence_keeps_its_step(tmp_path, monkeypatch):
    reads, read, record = [], TrainingLoop._read_losses, TrainingLoop.record
    monkeypatch.setattr(TrainingLoop, "_read_losses", lambda self: reads.append(self.history.step) or read(self))
    monkeypatch.setattr(
        TrainingLoop, "record", lambda self, loss, stop: record(self, loss / (self.history.step < 22), stop)
    )
    changes = ["train.steps=2000", "train.checkpoint_every=15", "seeds=1", "methods.a.encoding=none"]
    results = lg.run(write_study(tmp_path, STUDY), changes, methods=["a"], out=tmp_path / "out")
    assert (reads, results.failures) == ([10, 15, 20, 30], {"a-seed0": "the loss became inf at step 23"})


def test_in_worker_processes(alone, tmp_path, real_workers):
    assert run(tmp_path, "train.stack=3").code == 0
    require_as_alone(tmp_path, alone)


def test_a_dry_run_times_the_stacks(tmp_path, monkeypatch):
    timed = []
    monkeypatch.setattr("lengthgen.study.estimate.time_step", lambda *given: timed.append(given[-1]) or 100.0)
    out = run(tmp_path, "train.stack=3", "--dry-run", "--jobs", "2").out
    assert timed == [3]
    assert "3, 3 to a stack" in out
    assert "6.7 min" in out  # each run's share of 12 steps
    assert "3 runs to do, in about 20.0 min" in out


def test_a_stack_that_cannot_fit_is_refused(tmp_path):
    outcome = run(tmp_path, "train.stack=1000", "methods.t5.seeds=1000", "model.width=2048", "model.feed_forward=8192")
    assert (outcome.code, "train.stack: 1,000 stacked runs need at least" in outcome.err) == (2, True)
