"""Consecutive IDs from a random start, so that training reaches every row of a table."""

import numpy as np
from numpy.random import Generator

from lengthgen.config.spec import Count, Spec
from lengthgen.ids.scheme import InputBounds, TokenLayout, require_room
from lengthgen.ids.sequential import SequentialIds


class RandomStartIds(SequentialIds):
    """Consecutive IDs. Each training example draws its start; tests start at 0."""

    class Config(Spec):
        max_id: Count | None = None
        """The highest ID in training. By default that of the longest test."""

    def settle(self, train: InputBounds, test: InputBounds) -> Spec:
        config = self.config.defaults(max_id=max((train | test).tokens - 1, 1))
        require_room(config.max_id, train.tokens - 1)
        return config

    def highest(self, bounds: InputBounds, training: bool) -> int:
        return self.config.max_id if training else bounds.tokens - 1

    def assign(self, layout: TokenLayout, rng: Generator, training: bool) -> np.ndarray:
        ids = super().assign(layout, rng, training)
        if not training:
            return ids
        room = np.maximum(self.config.max_id + 1 - layout.real.sum(1), 0)
        return (ids + rng.integers(0, room, endpoint=True)[:, None, None]) * layout.real[..., None]
