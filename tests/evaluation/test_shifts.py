"""Tests on shifted distributions, from the evaluator to the report."""

import pytest

import lengthgen as lg
from lengthgen.config.options import merge
from lengthgen.evaluation import EvalConfig
from lengthgen.evaluation.exact_match import ExactMatchEvaluator
from lengthgen.evaluation.predictor import Prediction
from lengthgen.tasks import Size
from tests.support.commands import command, write_study
from tests.support.tasks import make_task

FLIP_FLOP = 'lengths = [8, 16]\n[task]\nkind = "flip-flop"\ntrain_length = 8\n[methods.a]\nencoding = "rope"\n'


class RepeatsTheLastBit:
    def predict(self, sequences, rng):
        guess = sequences.tokens[:, :-1].copy()
        guess[:, 1:] = sequences.tokens[:, :-2]
        return Prediction(0.0 * guess, guess)


def test_each_shift_is_drawn_with_its_own_options():
    """The last bit is surely the one to recall unless it was to be ignored, and is then right half the time."""
    cell = ExactMatchEvaluator(make_task("flip-flop"), EvalConfig(examples=40)).score(RepeatsTheLastBit(), Size(2000))
    found = [cell.metrics[f"token_accuracy{test}"] for test in ("", "@sparse", "@dense")]
    assert found == pytest.approx([1 - ignore / 2 for ignore in (0.8, 0.98, 0.1)], abs=0.04)


def test_a_study_stores_and_shows_them(tmp_path, blank_figures):
    others = "[methods.b]\neval.shifts.sparse.ignore = 0.5\n[methods.c]\neval.shifts = {}\n"
    outcome = command("run", write_study(tmp_path, FLIP_FLOP + others), "seeds=1", "--out", tmp_path / "out")
    assert merge({"shifts": {"x": {}}}, {"shifts": {}}) == {"shifts": {}}
    rows = lg.read(tmp_path / "out").rows
    tests = {name: {row["metric"].partition("@")[2] for row in rows if row["method"] == name} for name in "abc"}
    assert tests == {"a": {"", "sparse", "dense"}, "b": {"", "sparse"}, "c": {""}}
    page = (tmp_path / "out/report.html").read_text("utf-8")
    assert [page.count(f"These tests have ignore = {share}.") for share in (0.98, 0.1, 0.5)] == [2, 2, 2]
    assert outcome.out.count("Exact match, sparse") == 2, "two meanings of one name must not share a table"


def test_a_table_is_sized_for_the_longest_variant(tmp_path, blank_figures):
    study = 'lengths = [4]\nshifts.far.slots = 5\n[task]\nkind = "mqar"\ntrain_length = 4\nalphabet = 20\n'
    results = lg.run(write_study(tmp_path, study + '[methods.a]\nencoding = "learned"'), out=tmp_path / "out")
    assert sum(row["metric"] == "exact_match@far" for row in results.rows) == 2


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (["eval.shifts.x.ignor=0.5"], 'shifts.x.ignor: unknown key. Did you mean "ignore"'),
        (["eval.shifts.x.ignore=0.8"], "shifts.x: this changes no test example"),
        (["eval.shifts.x.one_length=true"], "shifts.x: this changes no test example"),
        (["task.kind=sort", "eval.shifts.x.alphabet=40"], "shifts.x: this changes the task's symbols"),
        (["task={kind='sort', alphabet=5, distinct=false}", "eval.shifts.x.distinct=true"], "shifts.x: 8 distinct"),
        (["eval.lengths=[1,8]"], "eval.lengths: flip-flop needs at least 2"),
        (['eval.shifts={"../x" = {ignore = 0.5}}'], "small letters, digits"),
        (["task.kind=text", "eval.shifts.x.bos=false"], "shifts: only tasks that are scored by exact match"),
    ],
)
def test_refusals(changes, message, tmp_path):
    outcome = command("run", write_study(tmp_path, FLIP_FLOP), *changes, "--out", tmp_path / "out")
    assert outcome.code == 2 and message in " ".join(outcome.err.split())
