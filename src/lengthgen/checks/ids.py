"""Checks a user's ID scheme on a task's own examples. The model is given its IDs even while it decodes."""

from collections.abc import Callable
from dataclasses import replace
from itertools import cycle

import numpy as np

from lengthgen.ids import IdScheme, InputBounds, TokenLayout
from lengthgen.tasks import Sequences

_Number = Callable[[TokenLayout], np.ndarray]


def _state(number: _Number, layout: TokenLayout, scheme: IdScheme, highest: int) -> str | None:
    """The IDs depend on the inputs and `rng` alone, in a new instance too."""
    first = number(layout)
    same = all(np.array_equal(first, number(layout)) for _ in range(2))
    return None if same else "the same inputs and rng gave other IDs. Draw nothing in __init__, and all else from rng"


def _causality(number: _Number, layout: TokenLayout, scheme: IdScheme, highest: int) -> str | None:
    """A response's later tokens change no ID."""
    assert layout.tokens is not None and layout.scored is not None
    rng, wanted, places = np.random.default_rng(0), number(layout), np.arange(layout.real.shape[1])
    for cut in rng.permutation(np.flatnonzero(layout.scored.any(0)))[:16]:
        later = layout.scored & (places >= cut)
        drawn = rng.choice(np.flatnonzero(layout.real), later.shape)  # so that each token keeps its flag of a digit
        digits = None if layout.digits is None else np.where(later, layout.digits.flat[drawn], layout.digits)
        found = number(replace(layout, tokens=np.where(later, layout.tokens.flat[drawn], layout.tokens), digits=digits))
        if (found != wanted)[:, :cut][layout.real[:, :cut]].any():
            return f"changing a response from token {cut} on changed an earlier ID, which gives the answer away"
    return None


def _declarations(number: _Number, layout: TokenLayout, scheme: IdScheme, highest: int) -> str | None:
    """`rising`, `consecutive` and `highest` are true."""
    ids = number(layout)
    steps = np.diff(ids, axis=1)[layout.real[:, 1:]]
    if (scheme.rising and (steps < 1).any()) or (scheme.consecutive and (steps != 1).any()):
        return f"it declares that its IDs are {'consecutive' if scheme.consecutive else 'rising'}, and they are not"
    if (found := ids[layout.real].max()) > highest:
        return f"it gave the ID {found}, and highest(bounds, training) is {highest}; override that"
    return None


ID_CHECKS = {"state": _state, "causality": _causality, "declarations": _declarations}


def _numbering(scheme: IdScheme, training: bool) -> _Number:
    """Number with this instance and with a second one in turn, as training and testing have their own."""
    instances = cycle([scheme, type(scheme)(scheme.config)])

    def number(layout: TokenLayout) -> np.ndarray:
        ids = next(instances).number(layout, np.random.default_rng(0), training)
        return np.broadcast_to(ids, (*layout.real.shape, ids.shape[2]))

    return number


def id_faults(scheme: IdScheme, examples: Sequences, bounds: InputBounds) -> dict[str, str]:
    """The fault under each check that fails. `bounds` are those of the examples."""
    layout, faults = examples.layout(), {}
    for training in (True, False):
        for name, check in ID_CHECKS.items():
            if fault := check(_numbering(scheme, training), layout, scheme, scheme.highest(bounds, training)):
                faults[name] = fault
    return faults


def id_warnings(scheme: IdScheme, example: Sequences) -> list[str]:
    """Warn if one example's IDs depend on where its response ends."""
    layout, number = example.layout(), _numbering(scheme, training=False)
    cut = TokenLayout(*(None if values is None else values[:, :-1] for values in vars(layout).values()))  # type: ignore[arg-type]
    if not example.target[0, -2] or np.array_equal(number(cut), number(layout)[:, :-1]):
        return []
    return [f"{type(scheme).__name__}'s IDs depend on the length of the response, so they may give that away"]
