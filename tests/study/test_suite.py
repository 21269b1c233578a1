"""A suite: every method on each of several tasks."""

import shutil

import pytest

import lengthgen as lg
from lengthgen.study.file import kept_values, read_study
from tests.support.commands import command, write_study

pytestmark = pytest.mark.xdist_group("suite")

SUITE = """
[suite.forward]
task = { kind = "copy", train_length = 3 }
eval.lengths = [3, 5]
train.steps = 4
[suite.backward]
task = { kind = "reverse", train_length = 2 }
model.width = 8
eval.lengths = [2, 4]
"""
METHODS = """
[methods.rope]
encoding = "rope"
[methods.later]
encoding = "none"
train = { start_from = "method:rope", steps = 2 }
"""


@pytest.fixture
def study(tmp_path):
    return write_study(tmp_path, SUITE + METHODS)


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    folder = tmp_path_factory.mktemp("suite")
    return lg.run(write_study(folder, SUITE + METHODS), ["seeds=1"], out=folder / "out")


def test_an_entry_outranks_the_top_of_the_file_and_a_method_outranks_both(study):
    read = read_study(study, ["train.steps=9"])
    steps = {name: draft.table["train"]["steps"] for name, draft in read.methods.items()}
    assert steps == {"rope on forward": 4, "later on forward": 2, "rope on backward": 9, "later on backward": 2}
    assert kept_values(read) == ["suite.forward keeps its own train.steps", "methods.later keeps its own train.steps"]


def test_an_entry_gives_the_runs_of_a_study_of_its_own(results, tmp_path):
    text = 'lengths = [2, 4]\n[task]\nkind = "reverse"\ntrain_length = 2' + METHODS
    alone = lg.run(write_study(tmp_path, text), ["seeds=1", "model.width=8"], out=tmp_path / "out")
    for name in ("rope", "later"):
        ours, theirs = (
            lg.load(each.folder / next(row["run"] for row in each.rows if row["method"] == method)).state_dict()
            for each, method in ((results, f"{name} on backward"), (alone, name))
        )
        assert ours.keys() == theirs.keys() and all(ours[key].equal(theirs[key]) for key in ours)


def test_each_entry_has_its_own_tables_and_is_a_column(results):
    page = results.report.read_text()
    assert "Result (forward)" in page and "Result (backward)" in page
    assert {(row["suite"], row["length"]) for row in results.rows if row["method"].startswith("rope")} == {
        *(("forward", 3), ("forward", 5), ("backward", 2), ("backward", 4))
    }


def test_a_name_picks_a_task_or_a_method_and_each_task_has_its_own_baseline(results, study, tmp_path, blank_figures):
    out = shutil.copytree(results.folder, tmp_path / "out")
    code, printed, said = command("report", out, "--baseline", "later")
    assert (code, said) == (0, "")
    assert all(f"rope on {task} against later on {task}" in printed for task in ("forward", "backward"))
    printed = command("report", out, "--methods", "forward", "--baseline", "later").out
    assert "rope on forward against" in printed and "backward" not in printed
    code, _, said = command("report", out, "--baseline", "forward")
    assert (code, "is a task of the suite" in said) == (2, True)
    printed = command("run", study, "--out", tmp_path / "new", "--methods", "backward", "--dry-run").out
    assert "later on backward" in printed and "forward" not in printed


@pytest.mark.parametrize(
    ("override", "words"),
    [
        ("suite.forwad.train.steps=3", 'suite.forwad: the suite has no such entry. Did you mean "forward"'),
        ("suite.backward.model.width=-1", "override: suite.backward.model.width: "),
        ("suite.backward.task.alphabet=3", "override: suite.backward.task.alphabet: "),
        ("suite.backward.encoding=t5", "override: suite.backward.encoding: "),
        ("suite.backward.tune.space.train.clip=3", "suite.backward.tune.space.train.clip: expected a list"),
        ("model.heads=16", "study.toml: suite.backward.model.width: 8 is not a multiple"),
        ("task.spaces=2", r"override \(on forward\): task.spaces: "),
        ("suite.rope.task=copy", "suite.rope: a method has this name too"),
        ("suite=3", "override: suite: expected at least one entry"),
    ],
)
def test_an_error_names_the_key_where_it_was_written(study, tmp_path, override, words):
    with pytest.raises(lg.InputError, match=words):
        lg.run(study, [override], out=tmp_path / "out")
