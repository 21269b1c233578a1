"""What is measured again, and what is kept."""

import errno
import json
import math
import os
import shutil

import pytest

import lengthgen as lg
from lengthgen.evaluation import DecoderPredictor
from lengthgen.store.run_folder import RunFolder
from tests.support.commands import command, snapshot
from tests.support.pinned import STORED

pytestmark = pytest.mark.usefixtures("blank_figures")


@pytest.fixture
def stored(tmp_path):
    return shutil.copytree(STORED / "format-1", tmp_path / "study")


def parity(folder, *overrides):
    results = lg.run(folder / "study.toml", overrides, out=folder / "out", methods="parity", device="cpu")
    return {(row["metric"], row["length"]): row for row in results.rows if row["method"] == "parity"}


def test_a_certificate_that_is_missing_is_made(stored):
    (file,) = stored.glob("out/runs/parity-seed0/scores/*.json")
    file.write_text(json.dumps(json.loads(file.read_text()) | {"certificate": None}))
    assert parity(stored)["certified", None]["value"] == 1


def test_scores_of_deleted_weights_are_never_reused(stored):
    (file,) = stored.glob("out/runs/parity-seed0/scores/*.json")
    file.write_text(file.read_text().replace('"exact_match": 8', '"exact_match": 77'))
    assert parity(stored)["exact_match", 4]["examples"] == 77
    (stored / "out/runs/parity-seed0/weights.safetensors").unlink()
    assert parity(stored)["exact_match", 4]["examples"] == 8


def test_a_diagnosis_with_other_options_is_made_again(stored):
    run = RunFolder(stored / "out/runs/text-seed0")
    settings = run.config().methods["text-scaled"].spec.score_settings()
    for flags, asked in ((["--skip-first"], (True, 64)), (["--skip-first", "--examples", 2], (True, 2))):
        assert command("diagnose", run.path, "--method", "text-scaled", "--lengths", 8, *flags).code == 0
        found = run.scores(settings).cells[8, None].diagnosis
        assert (found.skip_first, found.examples_asked) == asked


@pytest.mark.parametrize("arguments", [["certify"], ["eval", "--lengths", 9], ["diagnose", "--examples", 2]])
def test_a_read_only_run_is_measured(stored, arguments, monkeypatch):
    """Root may write anywhere, so the system's refusal is put in by hand."""

    def refusing(path, flags, *rest, opener=os.open, **options):
        if flags & (os.O_WRONLY | os.O_RDWR) and str(path).startswith(str(stored)):
            raise OSError(errno.EROFS, "Read-only file system", path)
        return opener(path, flags, *rest, **options)

    before = snapshot(stored)
    monkeypatch.setattr(os, "open", refusing)
    code, out, err = command(arguments[0], stored / "out/runs/parity-seed0", *arguments[1:])
    assert (code, bool(out), "is read-only" in err, snapshot(stored) == before) == (0, True, True, True)


def test_a_failed_test_withdraws_the_certificate(stored, monkeypatch):
    run, predict = stored / "out/runs/parity-seed0", DecoderPredictor.predict
    monkeypatch.setattr(
        DecoderPredictor, "predict", lambda *given: (found := predict(*given))._replace(guess=0 * found.guess)
    )
    assert command("eval", run, "--lengths", 500, "--examples", 8).code == 0
    assert json.loads((run / "certificate.json").read_text())["certified"] is False
    code, out, _ = command("certify", run)
    assert (code, "yet a test fails" in out) == (1, True)


def test_outputs_that_are_not_finite_are_wrong_and_are_told(tmp_path):
    (tmp_path / "nan.py").write_text(
        "import lengthgen as lg\nclass Far(lg.Encoding):\n"
        "    def embed(self, x, ids):\n        return x + 0 * (8.5 - ids).log()\n"
    )
    changes = [f"methods.{name}.eval.encoding={tmp_path}/nan.py:Far" for name in ("parity", "text")]
    changes += ["methods.parity.eval.certify=false", "eval.lengths=[4,8,16]", "eval.diagnostics=true"]
    results = lg.run(STORED / "format-1/study.toml", changes, out=tmp_path / "out", methods=["parity", "text"])
    scores = {(row["method"], row["metric"], row["length"]): row["value"] for row in results.rows}
    # At 8 bits only the last ID is past 8, and it predicts EOS, which an argmax over NaNs would get right.
    assert (scores["parity", "exact_match", 4], scores["parity", "exact_match", 8]) == (1, 0)
    assert (scores["text", "bits_per_byte", 16], ("text", "receptive_field", 16) in scores) == (math.inf, False)
    assert sum("gave NaN or infinite outputs" in notice for notice in results.notices) == 2
    assert "receptive field cannot be told" in results.report.read_text()
