"""Interruptions, crashes and damage, on real processes."""

import os
import random
import resource
import shutil
import signal
import subprocess
import time
from functools import partial
from pathlib import Path

import pytest

import lengthgen as lg
from lengthgen.launch import local
from lengthgen.store.run_folder import RunFolder
from tests.support.commands import command, wait_until, write_study
from tests.support.in_process import run_in_this_process
from tests.support.processes import Command

pytestmark = [pytest.mark.xdist_group("failures"), pytest.mark.usefixtures("blank_figures")]
# It slows the processes that a test starts, so that there is time to interrupt a short run.
BRAKE = """
import os, time
import lengthgen as lg

class Brake(lg.Encoding):
    def embed(self, x, ids):
        time.sleep(float(os.environ.get("BRAKE_SECONDS", 0)))
        return x
"""
STUDY = """lengths = [3]
[task]
kind = "addition"
train_length = 3
[methods.a]
encoding = ["t5", "brake.py:Brake"]
ids = "randomized"
model.dropout = 0.1
"""


LONGER = ["seeds=1", "train.steps=150", "train.checkpoint_every=7", "--device", "cpu"]


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("undisturbed")
    (folder / "brake.py").write_text(BRAKE)
    assert command("run", write_study(folder, STUDY), *LONGER, "--out", folder / "out").code == 0
    return folder


def heed_ctrl_c():
    """A test run in the background would hand on its own deafness to it."""
    signal.signal(signal.SIGINT, signal.default_int_handler)


def spawn(folder, out, brake=0.03, **options):
    arguments = ["run", folder / "study.toml", *LONGER, "--out", out]
    return Command(arguments, out.with_suffix(".log"), BRAKE_SECONDS=str(brake), **options)


def with_two_checkpoints(out):
    """The run, once it is in the middle of training."""
    run = RunFolder(out / "runs/a-seed0")
    wait_until(lambda: len(run.checkpoints()) >= 2)
    return run


def workers_of(process):
    found = subprocess.run(["ps", "-A", "-o", "pid=,ppid="], capture_output=True, text=True, check=True).stdout
    return [int(pid) for pid, parent in map(str.split, found.splitlines()) if int(parent) == process.pid]


def resume(folder, out):
    code, _, err = command("run", folder / "study.toml", *LONGER, "--out", out)
    assert code == 0
    assert "resuming from step" in err
    for file in ("results.csv", "runs/a-seed0/weights.safetensors", "runs/a-seed0/log.jsonl"):
        assert (out / file).read_bytes() == (folder / "out" / file).read_bytes()
    return err


def test_ctrl_c_saves_stops_and_resumes_exactly(undisturbed, tmp_path):
    process, run = spawn(undisturbed, tmp_path, brake=0.1, prepare=heed_ctrl_c), with_two_checkpoints(tmp_path)
    assert "training" in command("status", tmp_path).out
    assert "another lengthgen command" in command("run", undisturbed / "study.toml", *LONGER, "--out", tmp_path).err
    (worker,) = workers_of(process)
    os.kill(process.pid, signal.SIGINT)
    assert (process.wait(), "Run the same command again" in process.output) == (130, True)
    with pytest.raises(ProcessLookupError):
        os.kill(worker, 0)
    assert "stopped" in command("status", tmp_path).out
    assert "unfinished" in command("report", tmp_path).out
    stopped_at = run.status().step
    assert f"resuming from step {stopped_at}\n" in resume(undisturbed, tmp_path)


def test_a_killed_launcher_and_a_damaged_checkpoint_cost_nothing(undisturbed, tmp_path):
    process, run = spawn(undisturbed, tmp_path), with_two_checkpoints(tmp_path)
    process.kill()
    process.wait()
    wait_until(lambda: not run.is_locked())
    newest = run.checkpoints()[0]
    data = bytearray(newest.read_bytes())
    data[-20] ^= 1
    newest.write_bytes(data)
    assert f"{newest.name} is damaged" in resume(undisturbed, tmp_path)


def die_in_the_third_save():
    write = Path.write_bytes

    def write_half(path, data):
        if "checkpoint-0000000021" in path.name:
            write(path, data[: len(data) // 2])
            os.kill(os.getpid(), signal.SIGKILL)
        return write(path, data)

    Path.write_bytes = write_half


def test_sigkill_in_a_save_and_at_random_moments(undisturbed, tmp_path):
    """One process both launches and trains here, so that a single kill ends everything, as a power cut does."""
    out, run, moments = tmp_path / "out", RunFolder(tmp_path / "out/runs/a-seed0"), random.Random(0)
    assert spawn(undisturbed, out, workers=False, prepare=die_in_the_third_save).wait() == -signal.SIGKILL
    assert list(run.path.glob(".checkpoint-*.partial"))
    for _ in range(3):
        newest, process = run.checkpoints()[0], spawn(undisturbed, out, workers=False)
        wait_until(lambda: run.checkpoints()[0] > newest)  # noqa: B023
        time.sleep(moments.uniform(0, 0.25))
        process.kill()
        assert process.wait() == -signal.SIGKILL
        assert f"resuming from step {int(newest.stem[-10:])}\n" in process.output
    resume(undisturbed, out)
    assert not list(run.path.glob(".checkpoint-*.partial"))


def test_a_write_that_fails_never_costs_the_last_good_state(undisturbed, tmp_path):
    """A limit on file sizes stands in for a full disk, which tests/cluster makes for real."""
    process, run = spawn(undisturbed, tmp_path, workers=False), with_two_checkpoints(tmp_path)
    process.terminate()
    assert process.wait() == 130
    saved = {file: file.read_bytes() for file in run.checkpoints()}
    most = min(map(len, saved.values())) // 2
    process = spawn(undisturbed, tmp_path, prepare=partial(resource.setrlimit, resource.RLIMIT_FSIZE, (most, most)))
    assert (process.wait(), "Make room" in process.output, "Traceback" in process.output) == (1, True, False)
    assert {file: file.read_bytes() for file in run.checkpoints()} == saved
    resume(undisturbed, tmp_path)


def test_damaged_scores_are_measured_again(undisturbed, tmp_path):
    run = RunFolder(shutil.copytree(undisturbed / "out", tmp_path / "é copy") / "runs/a-seed0")
    next((run.path / "scores").iterdir()).write_text("{")
    assert command("run", undisturbed / "study.toml", *LONGER, "--out", tmp_path / "é copy").code == 0
    assert (tmp_path / "é copy/results.csv").read_bytes() == (undisturbed / "out/results.csv").read_bytes()


FAULTS = """
import os, pathlib, signal
import lengthgen as lg

class Fault(lg.Encoding):
    class Config(lg.Spec):
        how: str

    def embed(self, x, ids):
        print("noise on standard output")
        if pathlib.Path(__file__).with_name("mended").exists():
            return x
        if self.config.how == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        if self.config.how == "raise":
            raise MemoryError("no room")
        return x * float("nan")
"""


def test_failures_are_recorded_the_others_finish_and_the_next_run_retries(tmp_path, real_workers, monkeypatch):
    (tmp_path / "faults.py").write_text(FAULTS)
    (tmp_path / "brake.py").write_text(BRAKE)
    text = '[methods.b]\nencoding = "faults.py:Fault"\nsweep.encoding.how = ["kill", "nan", "raise"]\n'
    file, out = write_study(tmp_path, STUDY + text), tmp_path / "out"
    code, shown, err = command("run", file, "seeds=1", "--jobs", 1, "--out", out)
    assert code == 1
    assert (shown.count("failed: 1"), shown.count("diverged: 1"), shown.count("never learned: 1")) == (2, 1, 1)
    for cause in ("killed by SIGKILL", "MemoryError: no room", "the loss became nan at step 1"):
        assert cause in err
        assert cause in (out / "report.html").read_text()
    assert ",3,,diverged,1," in (out / "results.csv").read_text()

    (tmp_path / "mended").touch()
    monkeypatch.setattr(local, "run_in_workers", run_in_this_process)
    results = lg.run(file, ["seeds=1"], out=out)
    assert results.failures == {}
    assert len({row["method"] for row in results.rows if row["metric"] == "exact_match"}) == 4
