"""Checks a user's ID scheme on a task's own examples.

The model is given its IDs even while it decodes, so IDs that depend on the response can give the answer away. The
docstring of each check is shown by `lengthgen check`.
"""

from dataclasses import replace
from itertools import cycle

import numpy as np

from lengthgen.checks import Faults, Violation
from lengthgen.ids import IdScheme, InputBounds, TokenLayout
from lengthgen.tasks import Sequences

_CUTS = 16


class _Numberer:
    """Numbers tokens with a scheme and with a second instance in turn, since training and testing each have one."""

    def __init__(self, scheme: IdScheme, training: bool) -> None:
        self.scheme = scheme
        self.training = training
        self._instances = cycle([scheme, type(scheme)(scheme.config)])

    def number(self, layout: TokenLayout) -> np.ndarray:
        ids = next(self._instances).number(layout, np.random.default_rng(0), self.training)
        return np.broadcast_to(ids, (*layout.real.shape, ids.shape[2]))


def _check_state(numberer: _Numberer, layout: TokenLayout, bounds: InputBounds) -> None:
    """The IDs depend on the inputs and `rng` alone, in a new instance too."""
    first = numberer.number(layout)
    if not all(np.array_equal(first, numberer.number(layout)) for _ in range(2)):
        raise Violation("the same inputs and rng gave other IDs. Draw nothing in __init__, and all else from rng")


def _check_causality(numberer: _Numberer, layout: TokenLayout, bounds: InputBounds) -> None:
    """A response's later tokens change no ID."""
    assert layout.tokens is not None and layout.scored is not None
    rng = np.random.default_rng(0)
    wanted = numberer.number(layout)
    columns = np.arange(layout.real.shape[1])
    for cut in rng.permutation(np.flatnonzero(layout.scored.any(0)))[:_CUTS]:
        later = layout.scored & (columns >= cut)
        # The new tokens are copied from elsewhere in the batch, so that each keeps its flag of being a digit.
        drawn = rng.choice(np.flatnonzero(layout.real), later.shape)
        changed = replace(layout, tokens=np.where(later, layout.tokens.flat[drawn], layout.tokens))
        if layout.digits is not None:
            changed = replace(changed, digits=np.where(later, layout.digits.flat[drawn], layout.digits))
        earlier = layout.real & (columns < cut)
        if (numberer.number(changed) != wanted)[earlier].any():
            raise Violation(
                f"changing a response from token {cut} on changed an earlier ID, which gives the answer away"
            )


def _check_declarations(numberer: _Numberer, layout: TokenLayout, bounds: InputBounds) -> None:
    """`rising`, `consecutive` and `highest` are true."""
    scheme = numberer.scheme
    ids = numberer.number(layout)
    steps = np.diff(ids, axis=1)[layout.real[:, 1:]]
    if scheme.consecutive and (steps != 1).any():
        raise Violation("it declares that its IDs are consecutive, and they are not")
    if scheme.rising and (steps < 1).any():
        raise Violation("it declares that its IDs are rising, and they are not")
    highest = ids[layout.real].max()
    declared = scheme.highest(bounds, numberer.training)
    if highest > declared:
        raise Violation(f"it gave the ID {highest}, and highest(bounds, training) is {declared}; override that")


ID_CHECKS = {"state": _check_state, "causality": _check_causality, "declarations": _check_declarations}


def id_faults(scheme: IdScheme, examples: Sequences, bounds: InputBounds) -> Faults:
    """Run every check, as in training and as in testing. `bounds` are those of the examples."""
    layout = examples.layout()
    faults = {}
    for training in (True, False):
        for name, check in ID_CHECKS.items():
            try:
                check(_Numberer(scheme, training), layout, bounds)
            except Violation as violation:
                faults[name] = str(violation)
    return faults


def id_warnings(scheme: IdScheme, example: Sequences) -> list[str]:
    """Warn if one example's IDs depend on where its response ends."""
    if not example.target[0, -2]:  # without its last token, the example would have no response
        return []
    layout = example.layout()
    shorter = replace(layout, **{name: values[:, :-1] for name, values in vars(layout).items() if values is not None})
    numberer = _Numberer(scheme, training=False)
    if np.array_equal(numberer.number(shorter), numberer.number(layout)[:, :-1]):
        return []
    return [f"{type(scheme).__name__}'s IDs depend on the length of the response, so they may give that away"]
