"""Majority, as in Huang et al. (arXiv 2410.02140).

$ c a c b c = c $      $ 0 1 1 0 1 = 1 $
"""

from collections import Counter
from string import ascii_lowercase
from typing import Annotated

import numpy as np
from numpy.random import Generator
from pydantic import Field

from lengthgen.errors import InputError, shorten
from lengthgen.tasks import numbers
from lengthgen.tasks.symbolic import Example, Task


class Majority(Task):
    """Name the most frequent symbol, of which there is one. Hard examples have two symbols that nearly tie."""

    class Config(Task.Config):
        alphabet: Annotated[int, Field(ge=2, le=26)] = 26
        """How many letters there are. With 2 they are bits, and every count of zeros is equally likely."""

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.letters = "01" if config.alphabet == 2 else ascii_lowercase[: config.alphabet]
        self.symbols = self.letters + "="

    def example(self, rng: Generator, length: int) -> Example:
        while True:
            if len(self.letters) == 2:
                drawn = (rng.permutation(length) >= rng.integers(length, endpoint=True)).astype(int)
            else:
                drawn = rng.integers(len(self.letters), size=length)
            example = _example(self._text(drawn))
            if example is not None:
                return example

    def hard_example(self, rng: Generator, length: int) -> Example | None:
        winner, loser = rng.choice(len(self.letters), 2, replace=False)
        return _example(self._text(np.where(rng.permutation(length) <= length // 2, winner, loser)))

    def parse(self, problem: str) -> Example:
        example = _example(numbers.read_string(problem, self.letters))
        if example is None:
            raise InputError(f"no one symbol is the most frequent in {shorten(problem)!r}")
        return example

    def _text(self, drawn: np.ndarray) -> str:
        return "".join([self.letters[number] for number in drawn.tolist()])


def _example(text: str) -> Example | None:
    """The example that asks about this text, or None if two symbols tie."""
    (winner, most), *rest = Counter(text).most_common(2)
    return None if rest and rest[0][1] == most else Example(text + "=", winner)
