"""Sorting, as in Huang et al. (arXiv 2410.02140). Each number is one token.

$ 17 4 120 9 = 4 9 17 120 $
"""

from typing import Annotated

from numpy.random import Generator
from pydantic import Field

from lengthgen.config.spec import Count
from lengthgen.errors import InputError, shorten
from lengthgen.tasks.base import Size
from lengthgen.tasks.numbers import strip_problem
from lengthgen.tasks.symbolic import Example, Task


class Sort(Task):
    """Write numbers in rising order. Hard examples are runs of neighbouring numbers, shuffled."""

    class Config(Task.Config):
        alphabet: Annotated[Count, Field(ge=2, le=100_000)] = 150
        """How many numbers there are, from 0 up."""
        distinct: bool = True
        """No number comes twice in an example, so no length may pass `alphabet`."""

    unit = "numbers"
    _tokens_per_cell = 2

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.symbols = [*map(str, range(config.alphabet)), "="]
        self._separator = " "  # also where every number has one digit

    def least_tokens(self, size: Size) -> int:
        if self.config.distinct and size.length > self.config.alphabet:
            raise InputError(
                f"{size.length:,} distinct numbers cannot be drawn from {self.config.alphabet:,}; "
                "raise task.alphabet, or set task.distinct = false"
            )
        return super().least_tokens(size)

    def example(self, rng: Generator, length: int) -> Example:
        return _example(rng.choice(self.config.alphabet, length, replace=not self.config.distinct).tolist())

    def hard_example(self, rng: Generator, length: int) -> Example:
        span = min(length, self.config.alphabet)
        lowest = rng.integers(self.config.alphabet - span, endpoint=True)
        return _example((lowest + rng.permutation(length) % span).tolist())

    def parse(self, problem: str) -> Example:
        words = strip_problem(problem).replace(",", " ").split()
        if not words or not all(word.isdigit() and word in self.codes for word in words):
            raise InputError(
                f"expected numbers from 0 to {self.config.alphabet - 1}, with spaces or commas between them, "
                f"not {shorten(problem)!r}"
            )
        return _example(list(map(int, words)))


def _example(numbers: list[int]) -> Example:
    return Example([*map(str, numbers), "="], [*map(str, sorted(numbers))])
