"""What a task says about its own options."""

import pytest

from lengthgen.tasks import TASKS
from lengthgen.tasks.pairs import Pairs
from lengthgen.tasks.text import Text
from tests.support.corpora import prepared, write_folder
from tests.support.tasks import make_task

DECIDING = {
    "multiplication": {"multiplier_digits"},
    "long-multiplication": {"multiplier_digits"},
    "many-operands": {"train_operands"},
    "sort": {"alphabet", "distinct"},
    "majority": {"alphabet"},
    "flip-flop": {"ignore"},
    "mqar": {"alphabet", "slots", "power"},
    "pairs": {"bin_width", "held_out", "strict_tests"},
    "text": {"held_out", "bos", "pack", "group_copies"},
}


@pytest.mark.parametrize("kind", sorted(TASKS.kinds.keys() - {"mixture"}))
def test_only_some_options_decide_which_problems_are_tested(kind):
    task = make_task(kind, **({"path": "mine"} if kind in ("pairs", "rule") else {}))
    (problems,) = task.tested_problems()
    assert problems.keys() == DECIDING.get(kind, set())
    assert task.location_keys | task.presentation_keys <= task.Config.model_fields.keys()


def test_a_mixture_is_tested_on_the_problems_of_its_judged_parts():
    parts = {"a": {"kind": "sort", "alphabet": 20}, "b": "copy", "c": {"kind": "parity", "train_length": 3}}
    (alone,) = make_task("sort", alphabet=20).tested_problems()
    assert make_task("mixture", parts=parts).tested_problems() == [{"kind": "copy"}, {"kind": "sort", **alone}]


@pytest.mark.parametrize(
    "shared, source, overlaps",
    [
        ({}, {}, False),
        ({}, {"train_length": 5}, False),
        ({}, {"train_length": 15}, True),
        ({}, {"validation": True}, True),
        ({"bin_width": 2}, {"train_length": 5}, True),
        ({"test_path": "tests"}, {"train_length": 5}, True),
    ],
)
def test_pairs_overlap_unless_they_were_split_alike(shared, source, overlaps):
    options = Pairs.Config(path="mine", **shared).model_dump()
    assert Pairs.may_overlap(options | source, options) == overlaps


def test_a_corpus_tells_of_skipped_files_and_of_one_that_is_read_later(tmp_path):
    write_folder(tmp_path / "books")
    (tmp_path / "books" / "notes").write_bytes(bytes(range(256)))
    task, before = prepared(tmp_path, "books")
    assert task.reading_notices() == ["skipped notes (not text)"]
    (tmp_path / "books" / "notes").write_text("Some notes.")
    change = Text.describe_change(before, prepared(tmp_path, "books")[1])
    assert change == "a corpus that has changed since (notes was skipped then, and is not now)"
