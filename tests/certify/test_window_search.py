"""The enumeration of contexts, against the dense mask."""

import random
from itertools import product

import numpy as np
import pytest
import torch

from lengthgen.certify.contexts import ColumnContexts
from lengthgen.certify.window_search import Context, enumerate_contexts
from lengthgen.patterns import IdWindowPattern
from lengthgen.tasks import TASKS, Size
from tests.support import formulas

TASK_OPTIONS = {
    "addition": {},
    "copy": {},
    "reverse": {},
    "parity": {},
    "multiplication": {"multiplier_digits": 1, "multiplier_first": True},
}


def make(kind):
    return TASKS.choose({"kind": kind, **TASK_OPTIONS[kind]}).build()


def id_window(behind, ahead, sinks):
    return IdWindowPattern.Config(behind=behind, ahead=ahead, sinks=sinks)


def masked_contexts(task, example, window):
    """Contexts read off the dense mask, with no help from the library."""
    names, ids = task.spell(example.tokens[0]), example.places[0, :, 0].tolist()
    mask = formulas.mask({"kind": "id-window", **vars(window)}, torch.tensor(ids))
    for i in np.flatnonzero(example.target[0]) - 1:
        seen = [j for j in mask[i].nonzero().flatten().tolist() if j >= window.sinks]
        steps = range(-window.behind, window.ahead + 1)
        near = tuple("".join(sorted(names[j] for j in seen if ids[j] == ids[i] + step)) for step in steps)
        yield Context(names[i], "".join(sorted(names[: window.sinks])), near, names[i + 1])


def adversarial(kind, rng):
    for _ in range(60):
        alphabet = "01" if kind == "parity" else rng.choice(["09", "019", "45", "0", "9", "0123456789"])
        a, b = ("".join(rng.choices(alphabet, k=rng.choice([1, 2, 3, 4, 30]))) for _ in range(2))
        yield {"addition": f"{a}+{b}", "multiplication": f"{a}*{b[0]}"}.get(kind, a)


@pytest.mark.parametrize(
    ("kind", "window"),
    [
        ("addition", id_window(0, 1, 1)),
        ("addition", id_window(1, 0, 0)),
        ("multiplication", id_window(0, 1, 2)),
        ("multiplication", id_window(1, 1, 1)),
        ("copy", id_window(0, 1, 1)),
        ("copy", id_window(0, 0, 1)),
        ("reverse", id_window(1, 0, 1)),
        ("reverse", id_window(2, 1, 0)),
        ("parity", id_window(0, 1, 1)),
        ("parity", id_window(3, 3, 0)),
    ],
    ids=str,
)
def test_the_enumeration_holds_every_context_met(kind, window):
    task, rng = make(kind), np.random.default_rng(0)
    known = set(enumerate_contexts(task.columns(), window))
    space = ColumnContexts(task, task.columns(), window)
    for example in map(task.pose, adversarial(kind, random.Random(0))):
        contexts = list(masked_contexts(task, example, window))
        assert set(contexts) <= known
        assert contexts == space.read(example)
    for hard in (False, True):
        batch = task.test_batch(rng, 4, Size(5000), hard)
        assert {context for row in range(4) for context in space.read(batch[row : row + 1])} <= known


def test_the_enumeration_holds_nothing_else():
    task, window = make("parity"), id_window(1, 2, 0)
    problems = ["".join(bits) for n in range(1, 9) for bits in product("01", repeat=n)]
    met = {context for problem in problems for context in masked_contexts(task, task.pose(problem), window)}
    assert met == set(enumerate_contexts(task.columns(), window))
