"""Folders of format 1 open, resume and grow: read-only, killed midway, and after any default has changed."""

import json
import shutil
from pathlib import Path

import pytest

import lengthgen as lg
from lengthgen.cli.catalogue import families
from lengthgen.report import page
from lengthgen.store import migrate
from lengthgen.store.files import FORMAT
from tests.support.commands import command, snapshot
from tests.support.defaults import change_defaults
from tests.support.pinned import STORED
from tests.support.studies import csv_rows

pytestmark = pytest.mark.usefixtures("blank_figures")

RELEASED = STORED / "released-format-1"
FINISHED = sorted(STORED.glob("format-1*"))


def run(folder, *changes):
    return command("run", folder / "study.toml", *changes, "--out", folder / "out", "--device", "cpu", "--jobs", 1)


def versioned_files(folder):
    names = ("study.json", "config.json")
    return [file for file in folder.rglob("*.json") if file.name in names or file.parent.name == "scores"]


def assert_as_undisturbed(folder):
    shutil.copy(RELEASED / "undisturbed.csv", folder / "results.csv")
    found, wanted = csv_rows(folder / "out"), csv_rows(folder)
    values = [[float(row.pop("value")) for row in rows] for rows in (found, wanted)]
    assert found == wanted
    assert values[0] == pytest.approx(values[1], rel=1e-4)


def test_a_released_study_resumes_to_the_results_that_it_would_have_had(tmp_path):
    folder = shutil.copytree(RELEASED, tmp_path / "study")
    trained = {file: file.read_bytes() for file in folder.rglob("weights.safetensors")}
    code, _, err = run(folder)
    assert (code, "xpos-seed1: resuming from step 10" in err, "damaged" in err) == (0, True, False)
    kept = {line.split()[3] for line in err.splitlines() if " open, " in line}
    assert kept == {
        "encoding.scale_base",
        "eval.draw_more",
        "eval.scoring",
        "task.group_copies",
        "train.learning_rate",
        "model.embedding_std",
    }
    assert "2 runs to do" in err  # xpos-seed1 and layers-seed0, and no finished run is scored again
    assert_as_undisturbed(folder)
    assert {file: file.read_bytes() for file in trained} == trained
    assert {json.loads(file.read_bytes())["format"] for file in versioned_files(folder)} == {FORMAT}


def test_it_does_so_after_defaults_have_changed_and_what_is_added_stays_comparable(tmp_path, monkeypatch):
    change_defaults(monkeypatch)
    folder = shutil.copytree(RELEASED, tmp_path / "study")
    code, _, err = run(folder)
    assert (code, "leaves train.learning_rate open, so it keeps this folder's 0.001" in err) == (0, True), err
    assert_as_undisturbed(folder)

    added = ["methods.twin={encoding='xpos',eval.pattern='window'}", "methods.new.encoding=rope", "seeds=3"]
    assert run(folder, *added).code == 0
    runs = {(row["method"], row["run"]) for row in csv_rows(folder / "out")}
    assert {("twin", "runs/xpos-seed0"), ("xpos", "runs/xpos-seed2")} <= runs
    new, old = (lg.load(folder / f"out/runs/{name}-seed2", trust_code=True).config for name in ("new", "xpos"))
    assert [new[section] for section in ("task", "model", "train")] == [old[key] for key in ("task", "model", "train")]
    assert (new["eval"]["seed"], old["encoding"][0]["scale_base"]) == (0, 512)


@pytest.mark.parametrize("stored", FINISHED, ids=lambda path: path.name)
def test_every_finished_sample_is_complete_after_defaults_have_changed(stored, tmp_path, monkeypatch):
    change_defaults(monkeypatch)
    folder = shutil.copytree(stored, tmp_path / "study")
    code, _, err = run(folder)
    assert (code, "every run is complete" in err) == (0, True), err
    assert csv_rows(folder / "out") == csv_rows(stored / "out")


class Killed(BaseException):
    pass


@pytest.mark.parametrize("name", ["format-1", "format-1-tuned"])
def test_a_migration_that_is_killed_at_any_write_loses_nothing(name, tmp_path, monkeypatch):
    monkeypatch.setattr(page, "write_page", lambda *_: None)
    wanted, replace = lg.read(STORED / name / "out").rows, Path.replace

    def killed_before_write(number, folder):
        writes = []

        def counted(path, target):
            if len(writes) == number:
                raise Killed
            writes.append(target)
            return replace(path, target)

        with monkeypatch.context() as patch:
            patch.setattr(Path, "replace", counted)
            patch.setattr(Path, "unlink", lambda *_, **__: None)  # a killed process tidies nothing up
            try:
                run(folder)
            except Killed:
                return True
        return False

    number = 0
    while killed_before_write(number, folder := shutil.copytree(STORED / name, tmp_path / str(number))):
        assert lg.read(folder / "out").rows == wanted
        code, _, err = run(folder)
        assert (code, "every run is complete" in err, lg.read(folder / "out").rows) == (0, True, wanted), err
        number += 1
    assert number > len(versioned_files(STORED / name / "out/runs"))


@pytest.mark.parametrize("stored", [*FINISHED, RELEASED], ids=lambda path: path.name)
def test_a_folder_opens_without_a_single_write(stored, tmp_path):
    out = shutil.copytree(stored, tmp_path / "study") / "out"
    before = snapshot(out)
    rows = lg.read(out).rows
    row = next(row for row in rows if row["metric"] in ("perplexity", "exact_match"))
    model = lg.load(out / row["run"], method=row["method"], trust_code=True)
    assert model.evaluate(row["length"])[row["metric"]] == pytest.approx(row["value"], rel=1e-4)
    assert (command("status", out).code, snapshot(out) == before) == (0, True)


def test_an_option_of_a_later_release_neither_locks_a_folder_out_nor_hides_its_scores(study, monkeypatch):
    """As if the folder had been written before `rope` had `keep`, and `[train]` had `clip`."""
    wanted = csv_rows(study / "out")
    for file in versioned_files(study / "out"):
        table = json.loads(file.read_text(), object_hook=lambda each: {k: each[k] for k in each if k not in ABSENT})
        file.unlink()
        renamed = file.with_stem(file.stem[::-1]) if file.parent.name == "scores" else file
        renamed.write_text(json.dumps(table))
    code, _, err = run(study)
    assert (code, "every run is complete" in err, csv_rows(study / "out")) == (0, True, wanted), err


ABSENT = ("keep", "clip", "checksum")


def test_every_option_has_a_value_for_the_records_that_lack_it():
    keys = {"tasks": "task", "encodings": "encoding", "scalings": "scaling", "patterns": "pattern", "ids": "ids"}
    keys |= {"weightings": "weighting", "optimizers": "optimizer"}
    configs = {f"{keys[family]}.{kind}": config for family in keys for kind, (_, config) in families()[family].items()}
    sections = {name.rpartition(".")[2]: config for name, (_, config) in families()["sections"].items()}
    configs |= {name: config for name, config in sections.items() if name not in ("tune", "slurm")}
    missing = [
        f"{name}.{option}"
        for name, config in configs.items()
        for option, field in config.model_fields.items()
        if not field.is_required() and option not in migrate.ASSUMED.get(name, {})
    ]
    assert missing == [], "add to store/assumed_values.json the value that does what was done before"
