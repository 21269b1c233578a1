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
from lengthgen.tasks.assembly import FIRST_DIGIT, BuiltInTask, Segment
from lengthgen.tasks.base import Sequences, Size
from lengthgen.tasks.numbers import length_mask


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
        super().least_tokens(size)  # refuses a size that is too large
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
        return self._write(operands, (own * length_mask(counts, counts.max())).max(1), counts, rng)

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
        stacked = np.stack([numbers.pad_digits(operand, length) for operand in operands], 1)
        return self._write(stacked, np.array([length]), np.array([len(operands)]), None)

    def answer(self, response: str) -> str:
        last = response.rpartition(">")[2]
        return numbers.strip_zeros(last[::-1]) if last.isdigit() else response

    def _write(self, operands: np.ndarray, lengths: np.ndarray, counts: np.ndarray, rng: Generator | None) -> Sequences:
        """Write operands (batch, most, digits), of which each example has `counts` of up to `lengths` digits."""
        batch, most, _ = operands.shape
        widths = np.array([_digits_of_largest(n, m) for n, m in zip(lengths.tolist(), counts.tolist(), strict=True)])
        width = max(widths.max(), operands.shape[2])
        present = length_mask(counts, most)[:, :, None]
        operands = numbers.pad_digits(operands, width) * present
        sums = numbers.propagate_carries(np.pad(operands.cumsum(1), ((0, 0), (1, 0), (0, 0))))
        slots = np.arange(width + 1)  # a number's sign, and then its digits from the lowest

        def block(digits: np.ndarray, sign: str, keep: np.ndarray, mirrored: bool) -> Segment:
            """Write several numbers, each after its sign, or if `mirrored` highest digit first and before its sign."""
            tokens = np.pad(digits + FIRST_DIGIT, ((0, 0), (0, 0), (1, 0)), constant_values=self.codes[sign])
            rows = np.arange(digits.shape[1])[:, None]
            arrays = (tokens, slots + 1, rows + 1, keep & (slots <= widths[:, None, None]), slots > 0)
            order = -1 if mirrored else 1
            flat, place, number, kept, is_digit = (
                np.broadcast_to(x, tokens.shape)[..., ::order].reshape(batch, -1) for x in arrays
            )
            return Segment(flat, (place, number), kept, is_digit)

        # "=" stands in for the sign after the last operand, and for the sign before the first sum.
        last_sign = (np.arange(most) == counts[:, None] - 1)[:, :, None] & (slots == 0)
        first_sign = (np.arange(most + 1) == 0)[:, None] & (slots == 0)
        given = block(operands, "+", present & ~last_sign, mirrored=True)
        scratchpad = block(sums, ">", length_mask(counts + 1, most + 1)[:, :, None] & ~first_sign, mirrored=False)
        return self.assemble(batch, [given, self.sign("=", 1, 1)], [scratchpad], rng)


def _digits_of_largest(length: int, count: int) -> int:
    """The digits of count × (10^length - 1). Past 20 digits, the length only shifts the product."""
    head = min(length, 20)
    return len(str(count * (10**head - 1))) + length - head
