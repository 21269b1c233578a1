"""Abacus embeddings' IDs (McLeish et al., arXiv 2405.17399)."""

import numpy as np
from numpy.random import Generator

from lengthgen.config.spec import Natural, Spec
from lengthgen.errors import InputError
from lengthgen.ids.scheme import IdScheme, InputBounds, TokenLayout


def count_runs(digits: np.ndarray) -> np.ndarray:
    """Number each run of True along axis 1 as 1, 2, 3 …, and give the rest 0."""
    seen = digits.cumsum(1)
    return seen - np.maximum.accumulate(np.where(digits, 0, seen), axis=1)


class AbacusIds(IdScheme):
    """Each run of digits is numbered 1, 2, 3 …; other tokens get 0. Write numbers lowest digit first."""

    class Config(Spec):
        max_offset: Natural | None = None
        """Training adds a random offset from 0 to this, one per batch. By default enough for the longest test."""

    def settle(self, train: InputBounds, test: InputBounds) -> Spec:
        if not train.digit_run:
            raise InputError("Abacus IDs number the digits of numbers, and this task has none")
        return self.config.defaults(max_offset=max(test.digit_run - train.digit_run, 0))

    def levels(self, bounds: InputBounds) -> int:
        return 1

    def highest(self, bounds: InputBounds, training: bool) -> int:
        return bounds.digit_run + (self.config.max_offset if training else 0)

    def assign(self, layout: TokenLayout, rng: Generator, training: bool) -> np.ndarray:
        assert layout.digits is not None
        offset = rng.integers(0, self.config.max_offset, endpoint=True) if training else 0
        return (count_runs(layout.digits) + offset * layout.digits)[..., None]

    def warnings(self, layout: TokenLayout) -> list[str]:
        if layout.places is None or layout.digits is None:
            return []
        id_and_place = np.stack([count_runs(layout.digits)[0], layout.places[0, :, 0]], 1)[layout.digits[0]]
        if len(np.unique(id_and_place, axis=0)) == len(np.unique(id_and_place[:, 0])):
            return []
        return ["here Abacus gives one ID to digits of different places; write every number lowest digit first"]
