"""A mixture gives each part its own examples, its share of training and its own scores."""

import shutil
from collections import Counter

import numpy as np
import pytest

import lengthgen as lg
from lengthgen.evaluation import EvalConfig, evaluator_for
from lengthgen.evaluation.predictor import Prediction
from lengthgen.study.file import read_study
from lengthgen.tasks import Size
from tests.support.commands import EXAMPLES, command, write_study
from tests.support.studies import plan_of
from tests.support.tasks import make_task, spelled

PARTS = {"add": {"kind": "addition", "weight": 6}, "copy": {"kind": "copy", "weight": 3}, "far": {"kind": "reverse"}}
PARTS["far"]["train_length"] = 12
STUDY = '[task]\nkind = "mixture"\ntrain_length = 3\nparts.add = "addition"\n[methods.a]\nencoding = "rope"\n'


@pytest.mark.parametrize("hard_share", [0, 0.5])
def test_training_has_each_part_by_its_weight_and_its_length(hard_share):
    task, rng = make_task("mixture", train_length=4, parts=PARTS), np.random.default_rng(0)
    seen, longest = Counter(), Counter()
    for _ in range(200):
        batch = task.mixed_batch(rng, 4, hard_share) if hard_share else task.training_batch(rng, 4)
        assert len(batch) == 4 and batch.places is not None
        for text in spelled(task, batch):
            name, _, problem = text[1:-1].partition("]")
            prompt, response = problem.split("=")
            if name == "add":
                assert sum(map(int, prompt.split("+"))) == int(response[::-1])
            else:
                assert response == (prompt if name == "copy" else prompt[::-1])
            seen[name], longest[name] = seen[name] + 1, max(longest[name], len(response))
    assert [seen[name] / 800 for name in PARTS] == pytest.approx([0.6, 0.3, 0.1], abs=0.03)
    assert longest == {"add": 5, "copy": 4, "far": 12}


def test_each_part_is_tested_as_if_alone_and_the_headline_is_their_mean():
    task, seen = make_task("mixture", train_length=4, parts=PARTS | {"ff": "flip-flop"}), []

    class RightBut:
        def __init__(self, task, wrong=None):
            self.task, self.wrong = task, wrong

        def predict(self, sequences, rng):
            seen.extend(text.split("]")[-1].lstrip("$") for text in spelled(self.task, sequences))
            return Prediction(
                0.0 * sequences.tokens[:, 1:], sequences.tokens[:, 1:] + (sequences.tokens[:, :1] == self.wrong)
            )

    config = EvalConfig(examples=7, draw_more=False)
    evaluator, model = evaluator_for(task)(task, config), RightBut(task, task.codes["[copy]"])
    cell, mixed = evaluator.score(model, Size(6)), seen.copy()
    assert [cell.metrics[f"exact_match@{name}"] for name in task.parts] == [1, 0, 1, 1]
    assert (cell.metrics["exact_match"], cell.examples["exact_match"]) == (pytest.approx(2 / 3), 21)
    assert cell.metrics["exact_match_hard"] == 0.5 and evaluator.score_and_loss(model, 6)[0] == pytest.approx(2 / 3)
    assert {mistake.prompt[:5] for mistake in cell.mistakes} == {"copy:"} and task.footprint(None).places == ()
    seen.clear()
    for alone in map(make_task, ("addition", "copy", "reverse", "flip-flop")):
        evaluator_for(alone)(alone, config.model_copy(update={"shifts": {}})).score(RightBut(alone), Size(6))
    assert mixed == seen


def test_the_order_of_the_parts_changes_nothing():
    tasks = [make_task("mixture", parts=dict(parts)) for parts in (PARTS.items(), reversed(PARTS.items()))]
    assert np.array_equal(*(task.training_batch(np.random.default_rng(0), 9).tokens for task in tasks))


def test_methods_are_compared_where_their_headlines_are_of_the_same_tests(tmp_path):
    methods = {
        "a": {"kind": "addition"},
        "helped": {"kind": "mixture", "parts": {"add": PARTS["add"], "far": PARTS["far"]}},
        "lighter": {"kind": "mixture", "parts": {"add": "addition", "far": PARTS["far"]}},
        "mean": {"kind": "mixture", "parts": PARTS},
    }
    study = read_study({"methods": {name: {"task": task} for name, task in methods.items()}})
    records = plan_of(study, tmp_path).records()
    assert [records["a"].has_same_task(record) for record in records.values()] == [True, True, True, False]
    assert records["helped"].unit == records["a"].unit


def test_a_study_with_a_part_of_the_users(tmp_path, blank_figures):
    shutil.copy(EXAMPLES / "my_task.py", tmp_path)
    study, run = write_study(tmp_path, STUDY), tmp_path / "out/runs/a-seed0"
    changes = ["seeds=1", "task.parts.mine=my_task.py:Highest", "task.parts.sort=sort", "eval.final_answer=true"]
    assert command("run", study, *changes, "--out", tmp_path / "out").code == 0
    assert "Final answer right, mine" in (tmp_path / "out/report.html").read_text("utf-8")
    with pytest.raises(lg.InputError, match=r"uses code from my_task\.py"):
        lg.load(run)
    assert "the right answer is 702." in command("solve", run, "Add: 653+49", "--trust-code").err
    assert "the right answer is 4 17." in command("solve", run, "sort: 17 4", "--trust-code").err
    assert "start with a part's name" in command("solve", run, "653+49", "--trust-code").err
    with (tmp_path / "my_task.py").open("a") as file:
        file.write("CHANGED = True\n")
    again = command("run", study, *changes, "--out", tmp_path / "out")
    assert again.code == 2 and "an earlier version of my_task.py" in " ".join(again.err.split())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("task.parts.add.weight=0", "task.parts.add.weight: should be greater than 0"),
        ("task.parts.add.revers=all", "task.parts.add.revers: unknown key"),
        ("task.parts.words=text", "task.parts.words: a part must draw its own examples"),
        ("task.parts.add.train_length=5", "task.train_length: no part trains up to this length"),
        ("task.parts.sort={kind = 'sort', alphabet = 5}", 'in the part "sort", 12 distinct numbers'),
        ("eval.shifts.x.one_length=true", "a mixture has no shifted tests"),
    ],
)
def test_refusals(change, message, tmp_path):
    outcome = command("run", write_study(tmp_path, STUDY), change, "--dry-run")
    assert outcome.code == 2 and message in " ".join(outcome.err.split())
