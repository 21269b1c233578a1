"""The interface of ID schemes, and the default scheme."""

from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from numpy.random import Generator

from lengthgen.errors import InputError, OutOfRangeError
from lengthgen.spec import Spec


@dataclass
class TokenLayout:
    """What a task says about a batch of inputs, which are padded on the right."""

    real: np.ndarray
    """(batch, n): False on padding."""
    places: np.ndarray | None = None
    """(batch, n, levels): the task's coupled IDs at their lowest start. BOS, EOS and padding have 0."""
    digits: np.ndarray | None = None
    """(batch, n): True on digits."""


@dataclass(frozen=True)
class InputBounds:
    """The most tokens, coupled IDs and consecutive digits that inputs of some length have."""

    tokens: int
    places: tuple[int, ...] = ()
    """The highest coupled ID on each level; empty if the task has none."""
    digit_run: int = 0
    """The longest run of digits."""

    def __or__(self, other: "InputBounds") -> "InputBounds":
        places = tuple(map(max, self.places, other.places))
        return InputBounds(max(self.tokens, other.tokens), places, max(self.digit_run, other.digit_run))


class IdScheme:
    """Numbers the tokens 0, 1, 2 … in order."""

    class Config(Spec):
        pass

    config: Any

    rising: ClassVar[bool] = True
    """Each ID is above the one before it."""
    consecutive: ClassVar[bool] = True
    """Each ID is exactly one above the one before it."""

    def __init__(self, config: Spec) -> None:
        self.config = config

    def settle(self, train: InputBounds, test: InputBounds) -> Spec:
        """Return the options with their defaults filled in, or refuse a task that the scheme does not fit."""
        return self.config

    def levels(self, bounds: InputBounds) -> int:
        return 1

    def highest(self, bounds: InputBounds, training: bool) -> int:
        """The highest ID that inputs within these bounds can get."""
        return bounds.tokens - 1

    def assign(self, layout: TokenLayout, rng: Generator, training: bool) -> np.ndarray:
        """Give each token its IDs, as (batch or 1, n, levels)."""
        return np.arange(layout.real.shape[1])[None, :, None]

    def warnings(self, layout: TokenLayout) -> list[str]:
        """What a user should know about using the scheme on inputs like these."""
        return []

    def keeps_places(self) -> bool:
        """Whether tests use the task's coupled IDs just as they are."""
        return False


def require_room(max_id: int, needed: int) -> None:
    if needed > max_id:
        raise InputError(f"training needs IDs up to {needed}, past {max_id}", "max_id")


def require_range(max_id: int, needed: int) -> None:
    if needed > max_id:
        raise OutOfRangeError(f"this input needs IDs up to {needed}, out of range of max_id = {max_id}")
