"""Tuning is fair by construction: other seeds, other examples, and a choice that stands."""

import csv
import math
import shutil
from collections import defaultdict
from statistics import fmean

import pytest

import lengthgen as lg
from lengthgen.config.tune import TuneConfig
from lengthgen.evaluation import DecoderPredictor
from lengthgen.runs import training
from lengthgen.study.file import read_study
from lengthgen.training.loop import TrainingLoop
from tests.support.commands import command, snapshot, write_study
from tests.support.studies import TEXT, csv_rows, write_books

pytestmark = [pytest.mark.usefixtures("blank_figures"), pytest.mark.xdist_group("tuning")]

RATES = [1e-6, 3e-2, 1e-4]
UNTUNED = """lengths = [2, 3]
[task]
kind = "parity"
train_length = 2
[methods.a]
encoding = "rope"
train.steps = 40
[methods.b]
ids = "coupled"
encoding = "learned"
train.steps = 40
"""
STUDY = f"""{UNTUNED}tune.space.model.embedding_std = [0.1, 1]
[tune]
seeds = [100, 101]
examples = 20
space.train.learning_rate = {RATES}
"""


def run(folder, *changes):
    return command("run", folder / "study.toml", *changes, "--out", folder / "out")


def trials(folder):
    with (folder / "out/tuning.csv").open() as file:
        return list(csv.DictReader(file))


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    write_study(folder := tmp_path_factory.mktemp("tuned"), STUDY)
    return folder, lg.run(folder / "study.toml", out=folder / "out")


@pytest.fixture
def tuned(original, tmp_path):
    return shutil.copytree(original[0], tmp_path / "tuned")


def test_the_best_trial_is_trained_on_fresh_seeds_under_the_methods_own_name(original, tmp_path):
    folder, results = original
    scores = defaultdict(list)
    for row in trials(folder):
        scores[row["method"], row["trial"], row["chosen"]].append(float(row["value"]))
    for method, count in (("a", 3), ("b", 6)):
        means = {key[1:]: fmean(values) for key, values in scores.items() if key[0] == method}
        assert [mean for (_, chosen), mean in means.items() if chosen == "1"] == [max(means.values())]
        assert (len(means), results.tuned[method]["train.learning_rate"]) == (count, 3e-2)
    assert {row["init_seed"] for row in trials(folder)} == {"100", "101"}
    by_hand = {
        f"methods.{name}.{key}": value for name, values in results.tuned.items() for key, value in values.items()
    }
    assert results.rows == lg.run(write_study(tmp_path, UNTUNED), by_hand, out=tmp_path / "out").rows
    assert {(row["method"], row["init_seed"]) for row in results.rows} == {(name, n) for name in "ab" for n in (0, 1)}


def test_the_report_says_how_many_trials_and_on_which_lengths(original):
    table = (original[0] / "out/tables/tuning.tex").read_text()
    assert ("a & 3 & 100, 101 & 2, 3 &" in table, "b & 6 &" in table, "different numbers of trials" in table) == (
        True,
    ) * 3
    assert "validation examples of lengths 2, 3" in (original[0] / "out/tables/exact-match.tex").read_text()


def test_trials_never_see_a_test_example(tmp_path, monkeypatch):
    seen, predict = [], DecoderPredictor.predict
    monkeypatch.setattr(DecoderPredictor, "predict", lambda *given: seen.append(given[1].tokens) or predict(*given))
    write_study(tmp_path, STUDY)
    changes = ["task.kind=copy", "eval.lengths=[12]", "task.train_length=12", "tune.examples=6", "seeds=1"]
    assert run(tmp_path, *changes, "--methods", "a").code == 0
    validation, tests = ({row.tobytes() for batch in part for row in batch} for part in (seen[:-2:2], seen[-2:-1]))
    assert (len(validation), len(tests), validation & tests) == (6, 6, set())


def test_on_text_the_trials_have_documents_of_their_own(tmp_path):
    write_books(tmp_path)
    write_study(tmp_path, TEXT + "[tune]\nlengths = [16]\nspace.train.learning_rate = [1e-5, 1e-2]")
    results = lg.run(tmp_path / "study.toml", out=tmp_path / "out")
    assert results.tuned["scaled"] == {"train.learning_rate": 1e-2}
    trial, final = (
        lg.load(tmp_path / "out" / path)._stored for path in (trials(tmp_path)[0]["run"], "runs/rope-seed0")
    )
    scored, trained, tested = (
        {int(start) for start, _ in parts}
        for parts in (trial.evaluator("cpu").documents, trial.task.corpus.train, final.evaluator("cpu").documents)
    )
    assert (scored & trained, scored & tested, trained & tested, bool(scored)) == (set(), set(), set(), True)
    assert len(list((tmp_path / "out/tuning/runs").iterdir())) == 4  # both methods share each training
    assert not (tmp_path / "out/tuning/corpus").exists()


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ("tune.seeds=[1,100]", "seed 1 is both"),
        ("seeds=[101]", "seed 101 is both"),
        ("methods.a.seeds={init=[7],data=[100]}", "seed 100 is both"),
        ("tune.space.train.rate=[1]", "tune.space.train.rate: unknown key"),
        ("tune.space.model.width=[16,0]", "tune.space.model.width: should be"),
        ("tune.space.eval.seed=[1,2]", "the same examples"),
        ("tune.space.seeds=[1,2]", "tune.space.seeds: unknown key"),
        ("tune.space.model.width=16", "a list of values"),
        ("sweep.train.learning_rate=[0.1]", "swept too"),
        ("tune.space.task.kind=['copy','reverse']", "different examples"),
        ("tune.trails=3", 'Did you mean "trials"'),
        ("tune.lengths=[1e7]", "pass the limit"),
        ("methods.b.eval.certify=true", "cannot be certified"),
    ],
)
def test_a_mistake_is_refused_before_any_trial(tmp_path, change, words):
    write_study(tmp_path, STUDY)
    code, _, err = run(tmp_path, "tune.examples=1000", change)
    assert (code, words in err, (tmp_path / "out").exists()) == (2, True, False), err


def test_a_sample_of_the_grid_is_the_same_for_all_and_only_grows():
    space = {"model": {f"key{n}": list(range(10)) for n in range(30)}}
    few, more = (TuneConfig.read({"space": space, "trials": n}).points() for n in (5, 9))
    assert (len(few), len(more), all(point in more for point in few)) == (5, 9, True)
    assert len(TuneConfig.read({"space": {"model.width": [8, 16]}, "trials": 9}).points()) == 2
    with pytest.raises(lg.InputError, match=r"Set tune\.trials"):
        read_study({"task": "copy", "tune": {"space": space}, "methods": {"a": {}}})


def test_it_resumes(original, tmp_path, monkeypatch):
    trained, train = [], training.start_training

    def interrupted(stored, *given, **options):
        if len(trained) == 7 and interrupt:
            raise KeyboardInterrupt
        trained.append(stored.folder.path.name)
        return train(stored, *given, **options)

    monkeypatch.setattr(training, "start_training", interrupted)
    write_study(tmp_path, STUDY)
    interrupt = True
    assert run(tmp_path).code == 130
    assert "7 done" in command("status", tmp_path / "out").out
    assert "trials of a, b have not yet" in command("report", tmp_path / "out").err
    interrupt = False
    assert run(tmp_path).code == 0
    assert len(trained) == len(set(trained)) == 18 + 4
    assert (csv_rows(tmp_path / "out"), trials(tmp_path)) == (csv_rows(original[0] / "out"), trials(original[0]))


def test_the_choice_stands_when_seeds_and_lengths_are_added_and_needs_no_trial_again(tuned):
    before = trials(tuned)
    shutil.rmtree(tuned / "out/tuning")
    (tuned / "out/study.json").write_text("{")
    assert run(tuned, "seeds=3", "eval.lengths=[2,3,4]").code == 0
    assert (trials(tuned), (tuned / "out/tuning").exists()) == (before, False)
    assert {(row["init_seed"], row["length"]) for row in csv_rows(tuned / "out")} >= {("2", "4")}


@pytest.mark.parametrize(
    "change", ["tune.space.train.clip=[1,2]", "tune.seeds=[102]", "tune.lengths=[3]", "model.layers=2"]
)
def test_no_look_at_the_results_can_change_it(tuned, change):
    before = snapshot(tuned / "out")
    code, _, err = run(tuned, change)
    assert (code, "different study" in err, snapshot(tuned / "out") == before) == (2, True, True)


def test_typing_the_winner_in_does_not_hide_that_it_was_tuned(tuned):
    write_study(tuned, UNTUNED)
    changes = ["train.learning_rate=3e-2", "--methods", "a"]
    assert "were tuned on other seeds" in " ".join(run(tuned, *changes).out.split())
    assert "seed 100 is both" in run(tuned, "seeds=[100]", *changes).err


def test_a_trial_that_diverges_loses_and_one_that_crashes_holds_up_its_method(tmp_path, monkeypatch):
    loop = TrainingLoop.begin

    def troubled(self, *given):
        if self.config.learning_rate == 3e-2:
            self.trainer.decoder.head.weight.data.fill_(math.nan)
        if crashes and self.folder.path.name.startswith("b-") and self.config.learning_rate == 1e-6:
            raise MemoryError
        loop(self, *given)

    monkeypatch.setattr(TrainingLoop, "begin", troubled)
    write_study(tmp_path, STUDY)
    crashes = True
    results = lg.run(tmp_path / "study.toml", ["tune.seeds=[100]"], out=tmp_path / "out")
    assert ({row["method"] for row in results.rows}, list(results.failures.values())) == ({"a"}, ["MemoryError"] * 2)
    assert results.tuned["a"]["train.learning_rate"] != 3e-2
    assert lg.read(tmp_path / "out").failures == results.failures
    crashes = False
    assert run(tmp_path, "tune.seeds=[100]").code == 0
    assert {row["method"] for row in csv_rows(tmp_path / "out")} == {"a", "b"}


def test_a_dry_run_counts_the_trials(tmp_path):
    out = command("run", write_study(tmp_path, STUDY), "tune.trials=1", "--dry-run", "--methods", "a").out
    assert "4 runs to do" in out
