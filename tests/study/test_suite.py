"""A suite: every method on each of several tasks."""

import shutil

import pytest

import lengthgen as lg
from lengthgen.store.folders import StudyFolder
from lengthgen.store.run_folder import RunFolder
from lengthgen.study.file import read_study
from lengthgen.study.outranked import outranked_keys
from tests.support.commands import command, write_study
from tests.support.studies import plan_of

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
    assert outranked_keys(read) == [
        "suite.forward keeps its own train.steps",
        "methods.later keeps its own train.steps",
    ]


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


def planned(study, out, *overrides, only=None):
    return plan_of(read_study(study, overrides), out, only)


def starts(results):
    """The steps that each method's first weights had been trained for."""
    configs = {row["method"]: RunFolder(results.folder / row["run"]).config() for row in results.rows}
    return {method: config.start.steps for method, config in configs.items() if config.start}


@pytest.mark.parametrize("added_later", [False, True])
def test_entries_that_differ_only_in_their_sources_share_no_run(tmp_path, added_later, blank_figures):
    entry = '\n[suite.steps-{0}]\ntask = {{ kind = "copy", train_length = 2 }}\ntrain.steps = {0}\neval.lengths = [2]'
    texts = [METHODS + entry.format(3)] * added_later + [METHODS + entry.format(3) + entry.format(5)] * 2
    for text in texts:
        results = lg.run(write_study(tmp_path, text), ["seeds=1"], out=tmp_path / "out", jobs=1)
    assert starts(results) == {"later on steps-3": 3, "later on steps-5": 5}


def test_a_swept_method_is_named_with_or_without_its_task(study, tmp_path, blank_figures):
    changes = [
        "seeds=1",
        "methods.rope.sweep.encoding.base=[10, 20]",
        'methods.later.train.start_from="method:rope base=20"',
    ]
    out = lg.run(study, changes, out=tmp_path / "out", jobs=1).folder
    assert starts(lg.read(out)) == {"later on forward": 4, "later on backward": 12}
    printed = command("report", out, "--baseline", "rope base=10").out
    assert all(f"later on {task} against rope on {task} base=10" in printed for task in ("forward", "backward"))
    assert command("report", out, "--methods", "rope on forward").code == 0
    assert "is a sweep" in command("report", out, "--baseline", "rope on forward").err
    read = read_study(study, changes)
    assert read.select(["rope on forward"]) == ["rope on forward base=10", "rope on forward base=20"]
    assert read.select(["rope base=10"]) == ["rope on forward base=10", "rope on backward base=10"]
    with pytest.raises(lg.InputError, match=r'"rope" stands before this one\. Choose from: rope base=10, '):
        planned(study, tmp_path / "new", *changes[:2])


def test_a_method_takes_the_model_that_tuning_chose_for_its_source(study, tmp_path, blank_figures):
    space = ["suite.forward.tune.space.model.heads=[1, 4]", "suite.forward.tune.space.model.dropout=[0.1]"]
    changes = ["seeds=1", "methods.later.tune=false", *space]
    results = lg.run(study, changes, out=tmp_path / "out", jobs=1)
    models = {name: record.spec.model for name, record in StudyFolder(results.folder).manifest().methods.items()}
    assert models["later on forward"]["heads"] == results.tuned["rope on forward"]["model.heads"]
    assert (models["later on forward"]["dropout"], models["later on backward"]["heads"]) == (0, 2)


def test_tuning_on_one_entry_leaves_the_pairs_of_another_alone(tmp_path, blank_figures):
    (tmp_path / "pairs.csv").write_text("prompt,answer\n" + "".join(f"{n},{n % 7}\n" for n in range(10, 300)))
    pairs = '[suite.mine]\ntask = { kind = "pairs", path = "pairs.csv", train_length = 2 }\n'
    study = write_study(tmp_path, f'{pairs}[suite.copy]\ntask = "copy"\n[methods.rope]\nencoding = "rope"')

    def validates(*changes):
        plan = planned(study, tmp_path / "out", *changes, only=["mine"])
        return plan.records()["rope on mine"].spec.task["validation"]

    assert [validates(f"suite.{entry}.tune.space.train.clip=[1, 2]") for entry in ("copy", "mine")] == [False, True]
    lg.run(study, ["seeds=1", "suite.mine.task.validation=true"], out=tmp_path / "out", methods=["mine"])
    assert validates()  # pairs that a stored run has kept aside stay so


def test_each_entry_has_its_own_windows_of_a_text(tmp_path):
    (tmp_path / "text.txt").write_text(" ".join(map(str, range(9000))))
    entry = '[suite.at-{0}]\ntask = {{ kind = "text", path = "text.txt", train_length = 8 }}\neval.lengths = [8, {0}]\n'
    plan = planned(write_study(tmp_path, entry.format(16) + entry.format(64) + "[methods.a]"), tmp_path / "out")
    assert [record.spec.eval["context"] for record in plan.records().values()] == [16, 64]


@pytest.mark.parametrize(
    ("override", "notice"),
    [
        ("suite.forward.train.steps=9", "methods.later keeps its own train.steps"),
        (
            "suite.forward.model.layers=9",
            "methods.rope sweeps model.layers, so the value that is set for it is not used",
        ),
        (
            "methods.rope.model.layers=9",
            "methods.rope sweeps model.layers, so the value that is set for it is not used",
        ),
        ("task.kind=sort", "suite.bare keeps its own task.kind"),
        ("task=sort", "suite.bare keeps its own task.kind"),
        ("suite.bar.task.train_length=9", 'an override adds the entry "bar" to the suite'),
        ("suite.forward.task=sort", None),
        ("suite.forward.train.clip=9", None),
    ],
)
def test_a_key_that_has_no_effect_or_adds_an_entry_is_pointed_out(tmp_path, override, notice):
    suite = '[task]\nkind = "copy"\n[suite.bare]\ntask = "reverse"\n[suite.forward]\ntask.train_length = 3'
    study = write_study(tmp_path, suite + METHODS.replace('"rope"', '"rope"\nsweep.model.layers = [1, 2]'))
    read = read_study(study, [override])
    assert read.notices + outranked_keys(read) == [notice] * bool(notice)
