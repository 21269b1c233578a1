"""A study that a released version left in the middle goes on to the result that it would have had."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file

from tests.support.commands import command
from tests.support.pinned import STORED, pinned

pytestmark = pytest.mark.usefixtures("blank_figures")

SAMPLE = STORED / "half-finished-format-1"


def assert_as_if_undisturbed(run):
    log = [json.loads(line) for line in (run / "log.jsonl").read_text().splitlines()]
    assert [entry["step"] for entry in log] == list(range(1, 21))
    assert [entry["loss"] for entry in log] == pytest.approx(pinned("undisturbed_losses")[run.name], rel=1e-4)
    wanted = load_file(SAMPLE / "undisturbed" / f"{run.name}.safetensors")
    torch.testing.assert_close(load_file(run / "weights.safetensors"), wanted, atol=2e-4, rtol=0)


def test_it_resumes(tmp_path):
    study = shutil.copytree(SAMPLE, tmp_path / "study")
    assert "2 stopped" in command("status", study / "out").out
    code, _, err = command("run", study / "study.toml", "--out", study / "out", "--device", "cpu", "--jobs", 1)
    assert code == 0
    for name in ("built-in-seed4", "own-seed4"):
        assert f"{name}: resuming from step 10\n" in err
        assert_as_if_undisturbed(study / "out/runs" / name)
