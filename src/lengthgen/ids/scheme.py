"""The interface of ID schemes."""

from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from numpy.random import Generator

from lengthgen.config.spec import Spec
from lengthgen.errors import InputError

_SAMPLED_TOKENS = 1_000_000
_MOST_SAMPLES = 2000


@dataclass
class TokenLayout:
    """What a task says about a batch of inputs, which are padded on the right."""

    real: np.ndarray
    """(batch, n): False on padding."""
    places: np.ndarray | None = None
    """(batch, n, levels): the task's coupled IDs at their lowest start. BOS, EOS and padding have 0."""
    digits: np.ndarray | None = None
    """(batch, n): True on digits."""
    tokens: np.ndarray | None = None
    """(batch, n): 0 for BOS and padding, and from 1 up for the task's symbols in their order."""
    scored: np.ndarray | None = None
    """(batch, n): True on the tokens that the model has had to predict."""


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
    """Gives each token its position numbers. Override `assign`."""

    class Config(Spec):
        pass

    config: Any

    rising: ClassVar[bool] = False
    """Each ID is above the one before it."""
    consecutive: ClassVar[bool] = False
    """Each ID is exactly one above the one before it."""

    def __init__(self, config: Spec) -> None:
        self.config = config

    def assign(self, layout: TokenLayout, rng: Generator, training: bool) -> np.ndarray:
        """Give each token its IDs, as (batch or 1, n), or (batch or 1, n, levels). Draw from `rng` alone."""
        raise InputError(f"{type(self).__name__} must define assign(self, layout, rng, training)")

    def number(self, layout: TokenLayout, rng: Generator, training: bool) -> np.ndarray:
        """Call `assign`, and return its IDs as (batch or 1, n, levels)."""
        given = np.asarray(self.assign(layout, rng, training))
        ids = np.atleast_3d(given)
        batch, count = layout.real.shape
        if ids.dtype.kind not in "iu" or ids.ndim > 3 or ids.shape[:2] not in ((1, count), (batch, count)):
            raise InputError(
                f"{type(self).__name__}.assign must return integers ({batch}, {count}), not {given.dtype} {given.shape}"
            )
        return ids.astype(np.int64, copy=False)

    def settle(self, train: InputBounds, test: InputBounds) -> Spec:
        """Return the options with their defaults filled in, or refuse a task that the scheme does not fit."""
        return self.config

    def levels(self, bounds: InputBounds) -> int:
        return self._sample(bounds, training=False).shape[2]

    def highest(self, bounds: InputBounds, training: bool) -> int:
        """The highest ID that inputs within these bounds can get. By default it is found by sampling."""
        return max(int(self._sample(bounds, training).max()), bounds.tokens - 1)

    def _sample(self, bounds: InputBounds, training: bool) -> np.ndarray:
        """The IDs of many batches of the longest input, whose tokens are all one digit."""
        rng = np.random.default_rng(0)
        index = np.arange(bounds.tokens)[None]
        places = np.minimum(index[..., None], bounds.places) if bounds.places else None
        real = np.ones_like(index, bool)
        layout = TokenLayout(real, places, digits=index > 0, tokens=np.sign(index), scored=index > bounds.tokens // 2)
        draws = min(max(_SAMPLED_TOKENS // bounds.tokens, 1), _MOST_SAMPLES) if training else 1
        return np.concatenate([self.number(layout, rng, training) for _ in range(draws)])

    def warnings(self, layout: TokenLayout) -> list[str]:
        """What a user should know about using the scheme on inputs like these."""
        return []


def require_room(max_id: int, needed: int) -> None:
    if needed > max_id:
        raise InputError(f"training needs IDs up to {needed}, past {max_id}", "max_id")
