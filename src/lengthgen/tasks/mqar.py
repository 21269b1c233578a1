"""Multi-query associative recall (Arora et al., arXiv 2312.04927). Only the value after each query is scored.

$ 2 8 3 5 3 5 2 8 $
            ^   ^

In the paper's code a query is followed by a random symbol, and its value is only a label. Here the value follows it.
"""

from typing import Annotated

import numpy as np
from numpy.random import Generator
from pydantic import Field

from lengthgen.config.spec import Count, Positive
from lengthgen.errors import InputError, shorten
from lengthgen.tasks.base import Size
from lengthgen.tasks.numbers import strip_problem
from lengthgen.tasks.symbolic import Example, Task


class AssociativeRecall(Task):
    """List pairs of a key and a value, and then ask for each key once."""

    class Config(Task.Config):
        alphabet: Annotated[Count, Field(ge=2, le=100_000)] = 8192
        """How many symbols there are. Keys come from the lower half and values from the upper, none twice."""
        slots: Annotated[int, Field(ge=1, le=1000)] = 1
        """Places for a query, for each pair. Those that get none hold two random symbols."""
        power: Annotated[Positive, Field(le=10)] = 0.01
        """The g-th place is drawn with weight g^(power − 1), so that early ones are likelier. 1 makes all alike."""

    unit = "pairs"
    _tokens_per_cell = 2

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.symbols = list(map(str, range(config.alphabet)))
        self._separator = " "  # also where every number has one digit

    def cells(self, size: Size) -> int:
        return size.length * (1 + self.config.slots)

    def least_tokens(self, size: Size) -> int:
        if size.length > self.config.alphabet // 2:
            raise InputError(f"{size.length:,} pairs need a task.alphabet of at least {2 * size.length:,}")
        return super().least_tokens(size)

    def example(self, rng: Generator, length: int) -> Example:
        alphabet = self.config.alphabet
        slots = length * self.config.slots
        keys = rng.choice(alphabet // 2, length, replace=False)
        values = alphabet // 2 + rng.choice(alphabet - alphabet // 2, length, replace=False)
        # Sorting by log weight plus Gumbel noise draws one place after another, each by its weight.
        urgency = (self.config.power - 1) * np.log(np.arange(1, slots + 1)) + rng.gumbel(size=slots)
        places = np.argsort(-urgency)[:length]
        pairs = np.stack([keys, values], 1)
        queries = rng.integers(alphabet, size=(slots, 2))
        queries[places] = pairs
        scored = np.zeros((slots, 2), bool)
        scored[places, 1] = True
        return Example(_words(pairs), _words(queries), scored=scored.ravel().tolist())

    def parse(self, problem: str) -> Example:
        pairs, mark, queries = (part.replace(",", " ").split() for part in strip_problem(problem).partition("?"))
        table = dict(zip(pairs[::2], pairs[1::2], strict=False))
        known = all(word.isdigit() and word in self.codes for word in pairs)
        if not (mark and queries and known and 2 * len(table) == len(pairs) and set(queries) <= set(table)):
            raise InputError(
                f'expected keys with their values, a "?" and some of those keys, as in "2 8, 3 5 ? 3", not '
                f"{shorten(problem)!r}. All are numbers below {self.config.alphabet}, and no key is listed twice."
            )
        response = [word for key in queries for word in (key, table[key])]
        return Example(pairs, response, scored=[False, True] * len(queries))


def _words(numbers: np.ndarray) -> list[str]:
    return list(map(str, numbers.ravel().tolist()))
