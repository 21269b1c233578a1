"""`train.start_from` trains on from another run's weights."""

import shutil

import pytest
from safetensors.torch import load_file

import lengthgen as lg
from lengthgen.report import score_tables
from lengthgen.report.results import read_study_result
from lengthgen.store.folders import StudyFolder
from lengthgen.store.run_folder import RunFolder
from lengthgen.training.step import Trainer
from tests.support.commands import command, snapshot, write_study
from tests.support.pinned import STORED

pytestmark = pytest.mark.usefixtures("blank_figures")

STUDY = 'lengths = [3]\n[task]\nkind = "copy"\ntrain_length = 3\n[methods.a]\nencoding = ["learned", "t5"]\n'
START = "train.start_from='first/runs/a-seed{seed}'"
STILL = "train.learning_rate=1e-20"


def run(folder, out, *changes):
    return command("run", folder / "study.toml", *changes, "--out", folder / out)


def weights(folder, out, seed=0):
    return load_file(folder / out / f"runs/a-seed{seed}/weights.safetensors")


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    write_study(folder := tmp_path_factory.mktemp("first"), STUDY)
    assert run(folder, "first").code == 0
    return folder


@pytest.fixture
def folder(original, tmp_path):
    return shutil.copytree(original, tmp_path / "copy")


def test_each_seed_goes_on_from_its_own_run_with_new_examples(folder, monkeypatch):
    batches, backward = [], Trainer.backward
    monkeypatch.setattr(Trainer, "backward", lambda self, batch: batches.append(batch.tokens) or backward(self, batch))
    assert run(folder, "longer", "train.steps=24", "seeds=1").code == 0
    assert run(folder, "second", START, STILL).code == 0
    assert all(new.equal(old) for new, old in zip(batches[24:36], batches[12:24], strict=True))
    for seed in (0, 1):
        assert all(
            value.equal(weights(folder, "first", seed)[name]) for name, value in weights(folder, "second", seed).items()
        )
    assert "trained for 12 steps, last on lengths up to 3" in (folder / "second/report.html").read_text()


def test_at_another_length_and_with_other_encodings(folder):
    changes = [
        "train.start_from=first/runs/a-seed1",
        "task.train_length=6",
        "methods.a.encoding=['learned','kerple-log']",
    ]
    assert run(folder, "second", *changes, STILL).code == 0
    before, after, table = weights(folder, "first", 1), weights(folder, "second"), "positions.by_learned.0.table"
    assert (after[table].shape[1], after[table][:, :8].equal(before[table])) == (14, True)
    assert after["blocks.0.key.weight"].equal(before["blocks.0.key.weight"])
    page = (folder / "second/report.html").read_text()
    for words in ("all seeds start from the same", "rows 8 to 13", "kerple_log start afresh", "t5 are left out"):
        assert words in page


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ("model.heads=4", "model.heads = 2, not 4"),
        ("task.kind=addition", "other tokens"),
        ("task.kind=text", "other tokens"),
        ("methods.a.encoding={kind='t5',buckets=8}", "(2, 32), and this model's are (2, 8)"),
        ("seeds=3", "a-seed2 is not a run"),
        ("train.start_from=first", "is a study"),
    ],
)
def test_weights_that_do_not_fit_are_refused(folder, change, words):
    code, _, err = run(folder, "second", START, change)
    assert (code, words in err, "start_from" in err, (folder / "second").exists()) == (2, True, True, False), err


def test_a_changed_source_is_noticed_and_a_deleted_one_is_not_missed(folder):
    assert run(folder, "second", START).code == 0
    shutil.rmtree(folder / "first")
    assert "every run is complete" in run(folder, "second", START).err
    assert lg.load(folder / "second/runs/a-seed0").evaluate(3)
    assert run(folder, "first", "train.steps=5").code == 0
    before = snapshot(folder / "second")
    code, _, err = run(folder, "second", START)
    assert (code, "started from other weights" in err, snapshot(folder / "second") == before) == (2, True, True)


def test_a_resumed_run_does_not_start_over(folder, monkeypatch):
    assert run(folder, "whole", START, "seeds=1").code == 0
    step = Trainer.step
    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "step", lambda self, at: step(self, at) if at < 7 else 1 / 0)
        assert run(folder, "second", START, "seeds=1").code == 1
    assert "resuming from step 5" in run(folder, "second", START, "seeds=1").err
    assert all(value.equal(weights(folder, "whole")[name]) for name, value in weights(folder, "second").items())


LATER = """[methods.b]
encoding = "learned"
train = { start_from = "method:a", learning_rate = 1e-20 }
[methods.c]
train = { start_from = "method:b", learning_rate = 1e-20 }
"""


def test_one_command_trains_methods_that_start_from_one_another(tmp_path):
    write_study(tmp_path, STUDY + LATER)
    assert "6 runs to do" in run(tmp_path, "out", "--dry-run").out and run(tmp_path, "out").code == 0
    for seed in (0, 1):
        last = load_file(tmp_path / f"out/runs/c-seed{seed}/weights.safetensors")
        assert last["head.weight"].equal(weights(tmp_path, "out", seed)["head.weight"])
    assert "those of method:b, which were trained for 24 steps" in (tmp_path / "out/report.html").read_text("utf-8")
    (tmp_path / "out").rename(tmp_path / "moved")
    assert (
        run(tmp_path, "moved", "seeds=3").code == 0 and (tmp_path / "moved/runs/c-seed2/weights.safetensors").exists()
    )


def test_a_method_whose_source_has_diverged_is_named_and_not_trained(tmp_path):
    study = write_study(tmp_path, STUDY + LATER)
    results = lg.run(study, ["methods.a.train.learning_rate=1e30", "seeds=1"], out=tmp_path / "out")
    assert set(results.failures) == {"a-seed0", "b-seed0", "c-seed0"} and not (tmp_path / "out/runs/b-seed0").exists()


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        (["methods.b.train.start_from=method:c"], 'no method "c" stands before this one'),
        (["--methods", "b"], '"a" has no run with the seeds of b-seed0'),
        (["methods.b.model.layers=2"], "a has model.layers = 1, not 2"),
        (["methods.b.encoding={kind = 't5', buckets = 4}"], "its weights positions.by_t5.0.table are"),
        (["tune.space.train.clip=[1,2]"], "cannot be tuned"),
    ],
)
def test_a_source_in_the_same_study_is_checked_before_any_training(tmp_path, changes, words):
    write_study(tmp_path, STUDY + LATER)
    code, _, err = run(tmp_path, "out", *changes)
    assert code == 2 and words in " ".join(err.split()) and not (tmp_path / "out").exists()


def test_a_chain_of_runs_is_trained_to_the_longest_length_in_it(tmp_path):
    chain = "".join(
        f'[methods.{name}]\ntask.train_length = {length}\ntrain.start_from = "method:{source}"\n'
        for name, length, source in (("b", 3, "a"), ("c", 2, "b"))
    )
    study = write_study(tmp_path, 'lengths = [6]\n[task]\nkind = "copy"\ntrain_length = 6\n[methods.a]\n' + chain)
    lg.run(study, ["seeds=1"], out=tmp_path / "out")
    methods = read_study_result(StudyFolder(tmp_path / "out")).methods
    assert [row[1] for row in score_tables.verdicts(methods).rows] == ["6", "6", "6"]
    last = methods[-1]
    for cell in last.runs[0].scores.cells.values():
        cell.metrics["exact_match"] = 1.0
    assert last.outcome(last.runs[0]) == "learned"


def test_a_start_that_was_stored_without_its_length_gets_it_from_its_note():
    configs = [RunFolder(run).config() for run in (STORED / "format-1-tuned/out/runs").iterdir()]
    starts = [config.start for config in configs if config.start]
    assert starts and all(start.notes[0].endswith(f"up to {start.trained_to}") for start in starts)
