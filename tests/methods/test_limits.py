"""Each absurd size is refused before the work, under a cap of 4 GB on memory."""

import re
import resource
import sys

import pytest

from tests.support.commands import write_study
from tests.support.pinned import STORED
from tests.support.processes import Command
from tests.support.studies import ADDITION

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the cap")
THOUSAND = list(range(1, 1001))


def cap_memory():
    """On data and not on addresses, of which a CUDA build of torch takes gigabytes for its libraries."""
    resource.setrlimit(resource.RLIMIT_DATA, (4 << 30, 4 << 30))
    resource.setrlimit(resource.RLIMIT_CPU, (60, 60))


def refusal(tmp_path, *arguments):
    process = Command(arguments, tmp_path / "log", workers=False, prepare=cap_memory)
    assert (process.wait(), process.output.count("\n")) == (2, 1), process.output[-2000:]
    return process.output


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ("model.width=1e9", "model: "),
        ("model.width=1e9 model.head_dim=1e9 model.feed_forward=1e9", "model: "),
        ("task.train_length=1e7", "task.train_length: "),
        ("task={kind='many-operands',train_operands=3e6}", "task.train_length: "),
        ("task={kind='minesweeper',train_length=3000}", "task.train_length: "),
        ("train.batch_size=1e7", "train.batch_size: "),
        ("train.batch_size=1 train.examples=1e9", "train.examples: "),
        ("train.track_lengths=1e7", "train.track_lengths: "),
        ("train.track_lengths=1000 train.track_examples=1e7", "train.track_examples: "),
        ("eval.lengths=1e7", "eval.lengths: "),
        ("eval.second_lengths=1e7", "eval.lengths: "),
        (f"eval.lengths={THOUSAND} eval.second_lengths={THOUSAND}".replace(", ", ","), "1,000,000 pairs"),
        ("methods.rope.encoding={kind='fire',hidden=1e9}", "model: "),
        ("methods.rope.encoding={kind='learned',size=1e9}", "model: "),
        ("ids={kind='coupled',test_start=1e9}", "ids.max_id: "),
        ("a." * 3000 + "b=1", "at most 32 deep"),
        ("eval.lengths=" + "[" * 3000 + "]" * 3000, "at most 32 deep"),
    ],
    ids=lambda text: text[:40],
)
def test_a_study(tmp_path, changes, words):
    assert words in refusal(
        tmp_path, "run", write_study(tmp_path, ADDITION), *changes.split(), "--out", tmp_path / "out"
    )
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    "line", ["a." * 3000 + "b = 1", "[" + "a." * 400_000 + "b]", "a = " + "{ b.c = " * 99 + "1" + "}" * 99], ids=len
)
def test_a_deep_key_in_a_file(tmp_path, line):
    assert "at most 32 deep" in refusal(tmp_path, "run", write_study(tmp_path, f"{ADDITION}{line}"), "--dry-run")


def test_a_test_of_a_trained_model(tmp_path, finished):
    assert "eval.lengths: " in refusal(tmp_path, "eval", finished[0] / "out/runs/rope-seed0", "--lengths", "1e7")


@pytest.mark.parametrize("digits", [25_000_000, 12_000_000])
def test_a_problem(tmp_path, finished, digits):
    for run, problem in (
        (finished[0] / "out/runs/rope-seed0", "1" * digits + "+1"),
        (STORED / "format-1/out/runs/parity-seed0", "1" * digits),
    ):
        output = refusal(tmp_path, "solve", run, problem)
        assert "the most is 10,000,000" in output or "need at least" in output


def test_a_prompt_for_a_model_of_pairs(tmp_path):
    run = STORED / "format-1-pairs/out/runs/pairs-seed0"
    assert "need at least" in refusal(tmp_path, "solve", run, "1" * 9_000_000)


@pytest.mark.parametrize(
    "command",
    [
        "curves t5 --heads 1000000000",
        "curves --head-dim 1000000000",
        "check learned size=1e9",
        "show minesweeper --length 2000",
    ],
)
def test_the_other_commands(tmp_path, command):
    assert re.search("need at least|the most", refusal(tmp_path, *command.split()))
