"""What is measured again, and what is kept."""

import json
import shutil

import pytest

import lengthgen as lg
from lengthgen.store.run_folder import RunFolder
from tests.support.commands import command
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
    settings = run.config().methods["text-scaled"].settings
    for flags, asked in ((["--skip-first"], (True, 64)), (["--skip-first", "--examples", 2], (True, 2))):
        assert command("diagnose", run.path, "--method", "text-scaled", "--lengths", 8, *flags).code == 0
        found = run.scores(settings).cells[8, None].diagnosis
        assert (found.skip_first, found.examples_asked) == asked
