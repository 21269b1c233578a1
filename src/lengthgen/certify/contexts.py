"""The interface through which a certificate learns the contexts that it has to cover.

A context is all that one layer sees at a token, with the token that must come next. Under a local pattern a task has
finitely many, however long its examples grow.
"""

from collections.abc import Iterator, Mapping, Sequence
from itertools import product
from typing import Any

from numpy.random import Generator

from lengthgen.tasks import Sequences, Size, Task

EVERY_LENGTH = "Greedy decoding writes exactly the right response and EOS for {inputs}, at every length."


class ContextSpace:
    """The contexts of a model on a task. Each is hashable, and names the token that is `expected`."""

    task: Task
    source: str
    """What the task declares its contexts by, in words."""
    claim: str
    """What holds if a model is right in every context."""
    window: dict[str, int]
    """The pattern's sizes."""
    checked_lengths = (1, 2, 3, 5, 150)

    def witnesses(self) -> Mapping[str, Mapping[int, Any]]:
        """Short problems that hold every context between them, each with its contexts by place in the response."""
        raise NotImplementedError

    def read(self, example: Sequences) -> Sequence[Any]:
        """The context of each prediction in a one-row example, read off its tokens and IDs."""
        raise NotImplementedError

    def example(self, problem: str) -> Sequences:
        """Write a witness with its response."""
        return self.task.pose(problem)

    def checked_examples(self, rng: Generator) -> Iterator[Sequences]:
        """Draw a few random and a few hard examples of each length, to compare the task's declaration with."""
        for length, hard in product(self.checked_lengths, (False, True)):
            batch = self.task.test_batch(rng, 8, Size(length), hard)
            if batch is not None:
                yield from (batch[row : row + 1] for row in range(len(batch)))
