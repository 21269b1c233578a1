"""Finished studies and probes of every stored format still open."""

import json
import shutil

import pytest

import lengthgen as lg
from tests.support.commands import command
from tests.support.pinned import STORED
from tests.support.studies import csv_rows


@pytest.mark.parametrize("stored", sorted(STORED.glob("format-*")), ids=lambda path: path.name)
def test_stored_studies_still_open(stored, tmp_path):
    study = shutil.copytree(stored, tmp_path / "study")
    (study / "out/results.csv").unlink()
    code, _, err = command("run", study / "study.toml", "--out", study / "out", "--device", "cpu")
    assert code == 0
    assert "every run is complete" in err
    assert csv_rows(study / "out") == csv_rows(stored / "out")
    for row in csv_rows(stored / "out"):
        if row["metric"] in ("perplexity", "exact_match", "token_accuracy"):
            model = lg.load(study / "out" / row["run"], method=row["method"], trust_code=True)
            found = model.evaluate(int(row["length"]))
            assert found[row["metric"]] == pytest.approx(float(row["value"]), rel=1e-4)


def test_stored_trials_and_choices_still_open(tmp_path):
    stored = STORED / "format-1-tuned/out"
    out = shutil.copytree(stored, tmp_path / "out")
    (out / "tuning.csv").unlink()
    assert "the checkpoint with the best loss" in " ".join(command("report", out).out.split())
    assert (out / "tuning.csv").read_bytes() == (stored / "tuning.csv").read_bytes()
    assert lg.read(out).tuned == {"tuned": {"train.learning_rate": 0.03}}
    assert "which were trained for 60 steps" in (out / "report.html").read_text("utf-8")


def test_a_newer_format_is_refused(study):
    file = study / "out/study.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"format": 99}))
    assert "Upgrade lengthgen" in command("report", study / "out").err


def test_a_stored_rule_still_opens(tmp_path):
    stored = STORED / "discovered-format-1/out"
    out = shutil.copytree(stored, tmp_path / "out")
    (out / "results.csv").unlink()
    small = ["seeds=1", "model={width=32,feed_forward=32}", "train.steps=200"]
    code, _, err = command("run", out / "study.toml", *small, "--out", out, "--device", "cpu")
    assert (code, "every run is complete" in err, csv_rows(out)) == (0, True, csv_rows(stored)), err
    assert lg.load(out / "runs/discovered-seed0").solve("1001" * 50) == "1110" * 50
    assert command("certify", out / "runs/discovered-seed0").code == 0
