"""Addition of many numbers, with the running sums as scratchpad (Cho et al., arXiv 2410.15787).

token    $ 0 5 7 + 0 4 8 + 0 9 6 = 0 0 0 > 7 5 0 > 5 0 1 > 1 0 2 $
place    0 4 3 2 1 4 3 2 1 4 3 2 1 2 3 4 1 2 3 4 1 2 3 4 1 2 3 4 0
number   0 1 1 1 1 2 2 2 2 3 3 3 1 1 1 1 2 2 2 2 3 3 3 3 4 4 4 4 0
"""

from typing import Annotated

import numpy as np
from numpy.random import Generator
from pydantic import Field

from lengthgen.config.spec import Length
from lengthgen.tasks import numbers
from lengthgen.tasks.assembly import FIRST_DIGIT, BuiltInTask, Segment, first
from lengthgen.tasks.base import Size
from lengthgen.tasks.sequences import Sequences


class ManyOperands(BuiltInTask):
    """The sum of many numbers, by running sums. A second length sets how many. Hard ones are mostly nines."""

    class Config(BuiltInTask.Config):
        train_operands: Annotated[Length, Field(ge=2)] = 10
        """The most operands in training, and the number in tests without a second length."""

    symbols = "0123456789+=>"
    unit = "digits"
    second_unit = "operands"

    def cells(self, size: Size) -> int:
        return size.length * (size.second or self.config.train_operands)

    def least_tokens(self, size: Size) -> int:
        super().least_tokens(size)
        operands = size.second or self.config.train_operands
        return 2 * operands * (size.length + len(str(operands)))

    def training_batch(self, rng: Generator, count: int) -> Sequences:
        lengths = self.draw_lengths(rng, count)
        counts = self.draw_lengths(rng, count, 2, self.config.train_operands)
        # In half the examples every operand has the full length; in the rest, each draws its own.
        own = rng.integers(1, lengths[:, None], (count, counts.max()), endpoint=True)
        own = np.where(rng.random((count, 1)) < 0.5, lengths[:, None], own)
        if self.config.one_length:
            own[np.arange(count), rng.integers(0, counts)] = lengths
        operands = numbers.draw(rng, own.ravel(), lengths.max()).reshape(*own.shape, -1)
        return self._write(operands, (own * first(counts, counts.max())).max(1), counts, rng)

    def test_batch(self, rng: Generator, count: int, size: Size, hard: bool) -> Sequences:
        many = size.second or self.config.train_operands
        operands = numbers.draw(rng, np.full(count * many, size.length), size.length).reshape(count, many, -1)
        if hard:
            operands[rng.random(operands.shape) < 0.9] = 9
        return self._write(operands, np.full(count, size.length), np.full(count, many), None)

    def pose(self, problem: str) -> Sequences:
        operands = numbers.read_operands(problem, "+", "57+48+96", count=None)
        length = max(operand.shape[1] for operand in operands)
        self.least_tokens(Size(length, len(operands)))  # all are padded to the longest
        stacked = np.stack([numbers.widened(operand, length) for operand in operands], 1)
        return self._write(stacked, np.array([length]), np.array([len(operands)]), None)

    def answer(self, response: str) -> str:
        last = response.rpartition(">")[2]
        return numbers.plain(last[::-1]) if last.isdigit() else response

    def _write(self, operands: np.ndarray, lengths: np.ndarray, counts: np.ndarray, rng: Generator | None) -> Sequences:
        batch, most, _ = operands.shape
        widths = np.array([_digits_of_largest(n, m) for n, m in zip(lengths.tolist(), counts.tolist(), strict=True)])
        width = max(widths.max(), operands.shape[2])
        present = first(counts, most)[:, :, None]
        operands = numbers.widened(operands, width) * present
        sums = numbers.carried(np.pad(operands.cumsum(1), ((0, 0), (1, 0), (0, 0))))

        # Each number with its sign in slot 0, lowest digit first. An operand is then mirrored.
        def block(digits: np.ndarray, signs: np.ndarray, keep: np.ndarray, order: int) -> Segment:
            shape = (batch, digits.shape[1], width + 1)
            tokens = np.concatenate([np.broadcast_to(signs[:, None], (*shape[:2], 1)), digits + FIRST_DIGIT], 2)
            slots, rows = np.arange(width + 1), np.arange(shape[1])[:, None]
            arrays = (tokens, slots + 1, rows + 1, keep & (slots <= widths[:, None, None]), slots > 0)
            tokens, place, number, kept, is_digit = (
                np.broadcast_to(x, shape)[..., ::order].reshape(batch, -1) for x in arrays
            )
            return Segment(tokens, (place, number), kept, is_digit)

        last_sign = (np.arange(most) == counts[:, None] - 1)[:, :, None] & (np.arange(width + 1) == 0)
        given = block(operands, np.full(most, self.codes["+"]), present & ~last_sign, -1)
        steps = first(counts + 1, most + 1)[:, :, None] & (np.arange((most + 1) * (width + 1)) > 0).reshape(
            most + 1, -1
        )
        scratchpad = block(sums, np.full(most + 1, self.codes[">"]), steps, 1)
        return self.assemble(batch, [given, self.sign("=", 1, 1)], [scratchpad], rng)


def _digits_of_largest(length: int, count: int) -> int:
    """The digits of count × (10^length - 1). Past 20 digits, the length only shifts the product."""
    head = min(length, 20)
    return len(str(count * (10**head - 1))) + length - head
