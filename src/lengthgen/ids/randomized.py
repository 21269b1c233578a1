"""Randomized positions (Ruoss et al., arXiv 2305.16843)."""

import numpy as np
from numpy.random import Generator

from lengthgen.config.spec import Count, Spec
from lengthgen.errors import OutOfRangeError
from lengthgen.ids.scheme import InputBounds, TokenLayout, require_room
from lengthgen.ids.sequential import SequentialIds


class RandomizedIds(SequentialIds):
    """Distinct random IDs in rising order, drawn once per batch, in tests too."""

    class Config(Spec):
        max_id: Count | None = None
        """The highest ID drawn. By default twice the tokens of the longest test."""

    consecutive = False

    def settle(self, train: InputBounds, test: InputBounds) -> Spec:
        config = self.config.defaults(max_id=2 * (train | test).tokens)
        require_room(config.max_id, train.tokens - 1)
        return config

    def highest(self, bounds: InputBounds, training: bool) -> int:
        return self.config.max_id

    def assign(self, layout: TokenLayout, rng: Generator, training: bool) -> np.ndarray:
        count = layout.real.shape[1]
        max_id = self.config.max_id
        if count - 1 > max_id:
            raise OutOfRangeError(f"this input needs IDs up to {count - 1}, out of range of max_id = {max_id}")
        return np.sort(rng.choice(max_id + 1, count, replace=False))[None, :, None]
