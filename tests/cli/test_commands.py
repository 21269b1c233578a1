"""The commands around a study, and what wrong ones say."""

import re
import shutil
import subprocess
import sys

import pytest

import lengthgen as lg
from lengthgen import recipes
from lengthgen.cli import studies
from tests.support.commands import EXAMPLES, command, snapshot
from tests.support.studies import csv_rows


def test_eval_adds_lengths_and_report_rebuilds(study):
    assert command("eval", study / "out/runs/rope-seed1", "--lengths", "9,12").code == 0
    added = {(row["method"], row["init_seed"]) for row in csv_rows(study / "out") if row["length"] == "12"}
    assert added == {("rope", "1"), ("rope-window", "1")}
    before = snapshot(study)
    (study / "out/results.csv").unlink()
    shutil.rmtree(study / "out/figures")
    assert "(1 of 2)" in command("report", study / "out").out
    assert snapshot(study) == before


@pytest.mark.parametrize(
    ("typed", "message"),
    [
        ("run missing.toml", "missing.toml does not exist"),
        ("run certified-adition", 'no study file or recipe is named "certified-adition". Did you mean "certified-add'),
        ("run certified-copy --device tpu", 'unknown device "tpu". Choose from: auto, cpu'),
        ("run certified-copy --jobs 0", "jobs must be from 1 to 1,024, not 0"),
        ("run certified-copy --slurm --jobs 2", "set slurm.at_once and slurm.gpus in place of --jobs"),
        ("run certified-copy --methods other --dry-run", 'has no method "other". Choose from: local-coupling'),
        ("status .", ". is not a study: it has no study.json"),
        ("eval . --lengths 5", ". is not a run: it has no config.json"),
        ("eval . --lengths five", "--lengths: should be a valid integer, not 'five'"),
        ("show adition", 'unknown kind "adition". Did you mean "addition"?'),
        ("list ropes", 'nothing is named "ropes". Did you mean "rope"?'),
        ("frobnicate", 'Unknown command "frobnicate"'),
    ],
    ids=lambda text: text[:30],
)
def test_wrong_commands_exit_with_2_and_say_why(tmp_path, monkeypatch, typed, message):
    monkeypatch.chdir(tmp_path)
    code, out, err = command(*typed.split())
    assert (code, out) == (2, "")
    assert err.startswith("lengthgen: ")
    assert message in err
    assert not list(tmp_path.iterdir())


def test_help_status_and_report_need_no_torch(study):
    code = f"""
import sys
from lengthgen.cli import invoke
out = {str(study / "out")!r}
for arguments in (["--help"], ["run", "--help"], ["status", out], ["report", out]):
    assert invoke(arguments) == 0
assert "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", code], check=True, capture_output=True)


def test_list_show_and_init(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert all(word in command("list").out for word in ("sandwich", "id-window", "yarn", "certified-addition"))
    assert "scale_base" in command("list", "xpos").out
    assert "0 1 2 3 4 3 2 1 0" in command("show", "reverse").out
    assert "0 2 3 4 1 2 3 4 0" in command("show", f"{EXAMPLES}/my_task.py:Highest").out
    assert "<s>" in command("show", "text").out
    assert command("init", "certified-copy").out == (tmp_path / "certified-copy.toml").read_text()
    assert command("init", "certified-copy").code == 2
    code, out, _ = command("run", "certified-copy.toml", "--dry-run")
    assert code == 0
    assert "10 runs to do, in about" in out
    assert [file.name for file in tmp_path.iterdir()] == ["certified-copy.toml"]


def test_the_demo_goes_on_after_its_recipe_has_left_a_key_to_the_default(tmp_path, monkeypatch, blank_figures):
    monkeypatch.setattr(studies, "DEMOS", {"text": "demo-text"})
    tiny = recipes.read("demo-text").replace("seeds = 2", "seeds = 1").replace(", 256, 512, 1024]", "]")
    for line in ("steps = 3", ""):
        monkeypatch.setattr(recipes, "read", lambda _, line=line: re.sub(r"steps = \d+", line, tiny))
        code, out, err = command("demo", "--out", tmp_path, "--device", "cpu")
        assert (code, "Open the reports" in out) == (0, True)
    assert "every run is complete" in err
    assert lg.load(tmp_path / "text/runs/rope-seed0").config["train"]["steps"] == 3
