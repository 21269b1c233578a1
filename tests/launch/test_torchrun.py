"""Data-parallel training under torchrun."""

import socket
import subprocess
import sys

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from lengthgen.runs.stored import StoredRun
from lengthgen.store.run_folder import RunFolder
from tests.support.commands import command, wait_until, write_study
from tests.support.processes import Command
from tests.support.studies import write_books

pytestmark = pytest.mark.usefixtures("blank_figures")

STUDY = """lengths = [9]
[task]
kind = "addition"
train_length = 9
[methods.t5]
encoding = "t5"
ids = "randomized"
[methods.parts]
encoding = "learned"
ids = "coupled"
train.accumulate = 2
[methods.muon]
encoding = "rope"
train.optimizer = "muon"
"""


UNEVEN = ["seeds=1", "train.batch_size=7", "--device", "cpu"]


def torchrun(*arguments):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
    launcher += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen([*launcher, "-m", "lengthgen", "run", *arguments], **streams)


def two_ranks(folder, *arguments, **environment):
    """As torchrun would start them, but sooner, and with nobody to end one when the other fails."""
    with socket.create_server(("127.0.0.1", 0)) as unused:
        group = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(unused.getsockname()[1])}
    return [Command(["run", *arguments], folder / f"{rank}.log", RANK=rank, **group, **environment) for rank in "01"]


def test_two_ranks_equal_one_although_their_targets_differ(tmp_path):
    file = write_study(tmp_path, STUDY)
    process = torchrun(file, *UNEVEN, "--out", tmp_path / "two")
    assert command("run", file, *UNEVEN, "--out", tmp_path / "one").code == 0
    out, err = process.communicate(timeout=200)
    assert (process.returncode, out.count("Report:")) == (0, 1), err
    for name in ("muon-seed0", "t5-seed0", "parts-seed0"):
        one, two = (RunFolder(tmp_path / folder / "runs" / name) for folder in ("one", "two"))
        assert two.config().device == "cpu × 2"
        np.testing.assert_allclose(*([entry.loss for entry in run.log()] for run in (one, two)), rtol=1e-5)
        torch.testing.assert_close(load_file(one.weights), load_file(two.weights), atol=1e-5, rtol=0)

    stored = StoredRun(two, None, trust_code=False)
    scored = stored.method.trainer(stored.task, 0, 0).batch_at(0).scored
    assert scored[::2].sum() != scored[1::2].sum()


def test_a_forecast_on_the_first_rank_changes_no_weight(tmp_path):
    write_books(tmp_path)
    text = '[task]\nkind = "text"\npath = "books"\ntrain_length = 16\n[methods.rope]\nencoding = "rope"\n'
    arguments = [write_study(tmp_path, text), *UNEVEN, "model.dropout=0.1"]
    for forecast in ("false", "true"):
        for rank in two_ranks(tmp_path, *arguments, f"eval.forecast={forecast}", "--out", tmp_path / forecast):
            assert rank.wait() == 0
    without, forecast = (RunFolder(tmp_path / folder / "runs/rope-seed0") for folder in ("false", "true"))
    assert forecast.config().device == "cpu × 2"
    assert [list(entry.forecasts) for entry in forecast.log()] == [["64"]] * 12
    assert forecast.weights.read_bytes() == without.weights.read_bytes()


def test_two_ranks_with_static_shapes_equal_one_without(tmp_path):
    arguments = [write_study(tmp_path, STUDY), *UNEVEN, "--methods", "parts"]
    ranks = two_ranks(tmp_path, *arguments, "train.compile=true", "--out", tmp_path / "two", TORCHDYNAMO_DISABLE="1")
    assert command("run", *arguments, "--out", tmp_path / "one").code == 0
    assert [rank.wait() for rank in ranks] == [0, 0], ranks[0].output
    one, two = (RunFolder(tmp_path / folder / "runs/parts-seed0") for folder in ("one", "two"))
    np.testing.assert_allclose(*([entry.loss for entry in run.log()] for run in (one, two)), rtol=1e-5)


def test_a_stack_is_not_split_over_ranks(tmp_path):
    ranks = two_ranks(
        tmp_path, write_study(tmp_path, STUDY), "train.stack=2", "--device", "cpu", "--out", tmp_path / "o"
    )
    assert [rank.wait() for rank in ranks] == [2, 1]
    assert "train.stack: must be 1 where several processes" in ranks[0].output


def test_two_ranks_save_when_stopped_and_one_process_resumes(tmp_path):
    arguments = [write_study(tmp_path, STUDY), *UNEVEN, "train.steps=400", "train.tensorboard=true", "--methods", "t5"]
    ranks, run = two_ranks(tmp_path, *arguments, "--out", tmp_path / "out"), RunFolder(tmp_path / "out/runs/t5-seed0")
    wait_until(run.checkpoints)
    for rank in ranks:
        rank.terminate()
    assert [rank.wait() for rank in ranks] == [130, 130]
    assert "Run the same command again" in ranks[0].output
    step = run.status().step
    assert f"resuming from step {step}\n" in command("run", *arguments, "--out", tmp_path / "out").err

    events = EventAccumulator(str(run.board)).Reload().Scalars("train/loss")
    assert [event.step for event in events] == [entry.step for entry in run.log()] == list(range(2, 401, 2))
    assert [event.value for event in events] == pytest.approx([entry.loss for entry in run.log()])


def test_a_refused_study_ends_every_rank(tmp_path):
    ranks = two_ranks(
        tmp_path, write_study(tmp_path, STUDY), "train.batch_size=1", "--device", "cpu", "--out", tmp_path / "out"
    )
    assert [rank.wait() for rank in ranks] == [2, 1]
    assert [rank.output.count("an example for each process") for rank in ranks] == [1, 0]


def test_ranks_tune_and_select_together(tmp_path):
    file = write_study(tmp_path, STUDY + "[tune]\nseeds = [100]\nspace.train.learning_rate = [1e-5, 1e-2]")
    changes = [*UNEVEN, "train.select={length=9,every=6,examples=4}", "--methods", "t5"]
    ranks = two_ranks(tmp_path, file, *changes, "--out", tmp_path / "two")
    assert command("run", file, *changes, "--out", tmp_path / "one").code == 0
    assert [rank.wait() for rank in ranks] == [0, 0]
    one, two = (RunFolder(tmp_path / folder / "runs/t5-seed0") for folder in ("one", "two"))
    assert (two.config().device, two.config().spec.train["learning_rate"]) == ("cpu × 2", 1e-2)
    torch.testing.assert_close(load_file(one.weights), load_file(two.weights), atol=1e-3, rtol=0)
