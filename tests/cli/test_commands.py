"""The commands around a study, and what wrong ones say."""

import shutil
import subprocess
import sys

import pytest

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
    "arguments",
    [
        ["run", "missing.toml"],
        ["run", "certified-adition"],
        ["run", "certified-copy", "--device", "tpu"],
        ["run", "certified-copy", "--methods", "other", "--dry-run"],
        ["status", "."],
        ["eval", ".", "--lengths", "5"],
        ["eval", ".", "--lengths", "five"],
        ["show", "adition"],
        ["list", "ropes"],
        ["frobnicate"],
    ],
    ids=" ".join,
)
def test_wrong_commands_exit_with_2(tmp_path, monkeypatch, arguments):
    monkeypatch.chdir(tmp_path)
    code, out, err = command(*arguments)
    assert (code, out) == (2, "")
    assert err.startswith("lengthgen: ")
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
