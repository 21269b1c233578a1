"""The certificate of long multiplication: its contexts against an independent search, and a really trained model."""

from itertools import pairwise, product

import pytest
import torch

import lengthgen as lg
from lengthgen.certify.certificate import check_conditions
from lengthgen.certify.contexts import StencilContexts
from lengthgen.tasks.long_multiplication import MultiplicationRule
from tests.support import formulas
from tests.support.commands import command
from tests.support.pinned import STORED
from tests.support.scratchpad import factors, scratchpad
from tests.support.tasks import make_task
from tests.support.trainers import trainer_for

RUN = STORED / "long-multiplication"
OFFSETS = MultiplicationRule.offsets
STENCIL = {"kind": "stencil", "offsets": OFFSETS}


def contexts_in(a, b):
    """Read each context off the scratchpad by its IDs."""
    cells, earlier = scratchpad(a, b), {}
    for (token, place, row, role), (following, *_) in pairwise(cells[1:]):
        earlier |= {(place, row, role): token, (place, "any", role): token, ("any", row, role): token}
        if role > 2:
            keys = [(x if x == "any" else place + x, y if y == "any" else row + y, role + z) for x, y, z in OFFSETS]
            yield token, tuple(earlier.get(key, "") for key in keys), following


def test_the_listed_contexts_are_exactly_those_of_real_problems():
    listed, met = set(MultiplicationRule().contexts()), set()
    for a, b in [*product(map(str, range(100)), "0123456789"), *factors(700, [1, 2, 3, 9, 30])]:
        met.update(contexts_in(a, b))
    assert met <= listed
    task = make_task("long-multiplication")
    for problem, contexts in StencilContexts(task, MultiplicationRule()).witnesses().items():
        if not met.issuperset(contexts.values()):
            met.update(contexts_in(*problem.split("*")))
    assert met == listed


def test_a_context_is_all_that_the_dense_mask_shows():
    task = make_task("long-multiplication")
    for a, b in factors(12, [1, 2, 4]):
        example = task.pose(f"{a}*{b}")
        names, mask = (
            task.spell(example.tokens[0]),
            formulas.mask(STENCIL | {"sinks": 1}, torch.tensor(example.places[0])),
        )
        contexts = StencilContexts(task, MultiplicationRule()).read(example)
        assert contexts == list(contexts_in(a, b))
        for context, row in zip(contexts, mask[-len(contexts) - 1 : -1], strict=True):
            assert sorted("$" + "".join(context.seen)) == sorted(names[j] for j in row.nonzero().flatten())


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda contexts: contexts[1:], "lacks one of its own example"),
        (lambda contexts: [contexts[0]._replace(expected="7"), *contexts[1:]], "lacks one of its own example"),
    ],
)
def test_a_false_list_of_contexts_is_caught(change, reason):
    rule = MultiplicationRule()
    contexts = change(list(dict.fromkeys(rule.contexts())))
    rule.contexts = lambda: contexts
    with pytest.raises(lg.InputError, match=reason):
        StencilContexts(make_task("long-multiplication"), rule).witnesses()


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"pattern": "id-window"}, 'needs the "stencil" pattern'),
        ({"pattern": STENCIL | {"offsets": OFFSETS[1:]}}, "not the task's own"),
        ({"pattern": STENCIL | {"offsets": [*OFFSETS, [0, 0, 0]]}}, "not the task's own"),
        ({"pattern": STENCIL | {"sinks": 2}}, "not the task's own"),
        ({"encoding": {"kind": "offset-table", "offsets": [[1, 0, -3]]}}, "may tell keys at one offset apart"),
        ({"encoding": "learned"}, "sees the position"),
        ({"model": {"layers": 2}}, "2 layers"),
        ({"task": {"kind": "long-multiplication", "spaces": 0.1}}, "declares no stencil"),
        ({"task": "addition", "pattern": "stencil"}, "declares no stencil"),
    ],
    ids=str,
)
def test_what_the_contexts_do_not_cover_is_refused(change, reason):
    local = {"ids": "coupled", "encoding": "offset-table", "pattern": STENCIL, "model": {"layers": 1}}
    trainer = trainer_for(**{"task": "long-multiplication"} | local | change)
    with pytest.raises(lg.InputError, match=reason):
        check_conditions(trainer.decoder, trainer.scheme, trainer.task)


def test_the_trained_multiplier_is_certified():
    certificate = lg.load(RUN).certify()
    assert (certificate["certified"], certificate["contexts"]) == (True, len(set(MultiplicationRule().contexts())))
    assert "any two whole numbers" in certificate["claim"]


@pytest.mark.parametrize(
    ("a", "b"), [(0, 0), (0, 987), (987, 0), (10**12 - 1, 10**14 - 1), (100_020_003, 5_000_607), (7, 3**300)]
)
def test_solve_prints_the_product_alone(a, b):
    assert command("solve", RUN, f"{a:,} * {b}") == (0, f"{a * b}\n", "")


def test_a_fault_in_one_rare_context_is_found():
    """The fault is where 9 × 9, a carry of 9 and a 9 from above meet, which no problem of two digits shows."""
    model = lg.load(RUN)
    head, features = model._decoder.head, []
    with head.register_forward_hook(lambda _, given, __: features.append(given[0])):
        model(*model.encode("9999*99"))
    place = list(contexts_in("9999", "99")).index(("9", ("9", "9", "9", "", "", "", "", ""), "9"))
    target = features[0].reshape(-1, features[0].shape[-1])[len("$9999*99") + place].detach()

    def wrong_there(_, given, logits):
        return logits.where((given[0] - target).abs().amax(-1, keepdim=True) > 1e-3, logits.roll(1, -1))

    head.register_forward_hook(wrong_there)
    assert model.solve("87*96") == str(87 * 96)
    certificate = model.certify()
    assert (certificate["certified"], certificate["failing_contexts"]) == (False, 1)
    a, b = certificate["counterexample"]["problem"].split("*")
    assert model.solve(f"{a}*{b}") != str(int(a) * int(b))
