"""Addition of two numbers.

token   $ 6 5 3 + 0 4 9 = 2 0 7 0 $
ID      0 4 3 2 1 4 3 2 1 2 3 4 5 0
"""

from collections.abc import Iterable, Sequence
from itertools import product
from typing import Any, Self

import numpy as np
from numpy.random import Generator
from pydantic import model_validator

from lengthgen.errors import InputError
from lengthgen.tasks import numbers
from lengthgen.tasks.assembly import Arithmetic
from lengthgen.tasks.base import Sequences, Size
from lengthgen.tasks.structure import Column, Columns


class Addition(Arithmetic):
    """The sum of two numbers. A second length sets the second operand's digits."""

    class Config(Arithmetic.Config):
        mirror_ids: bool = False
        """Coupled IDs fall along the answer, as the paper prints them, instead of rising."""
        extra_zero: bool = False
        """Start each operand with one more 0, so that the prompt has every place, and every hint, of the answer."""
        equals_at_answer: bool = False
        """With `reverse = "none"`, "=" takes the ID next to the first answer digit's, as in the coupling paper."""

        @model_validator(mode="after")
        def _check_ids(self) -> Self:
            if self.equals_at_answer and self.mirror_ids and self.reverse == "none":
                raise InputError('with mirror_ids, "=" would get the ID of BOS', "equals_at_answer")
            return self

    symbols = "0123456789+="
    second_unit = "digits of the second operand"
    presentation_keys = Arithmetic.presentation_keys | {"mirror_ids", "extra_zero", "equals_at_answer"}

    def training_batch(self, rng: Generator, count: int) -> Sequences:
        config = self.config
        longer = self.draw_lengths(rng, count)
        if config.leading_zeros:
            lengths = [longer, longer]
        elif config.one_length:
            # The paper's sampler, given the longer operand's length.
            longer = np.maximum(longer, self.draw_lengths(rng, count))
            other = rng.integers(config.min_length, longer, endpoint=True)
            swap = rng.random(count) < 0.5
            lengths = [np.where(swap, other, longer), np.where(swap, longer, other)]
        else:
            lengths = [longer, self.draw_lengths(rng, count)]
        width = int(np.max(lengths))
        a, b = (numbers.draw(rng, counts, width, config.leading_zeros) for counts in lengths)
        return self._write(a, b, lengths, rng, training=True)

    def test_batch(self, rng: Generator, count: int, size: Size, hard: bool) -> Sequences:
        lengths = [np.full(count, size.length), np.full(count, size.second or size.length)]
        width = int(np.max(lengths))
        a, b = (numbers.draw(rng, counts, width) for counts in lengths)
        if hard:
            long, short = (a, b) if size.length == width else (b, a)
            _chain_carries(rng, long, short, int(np.min(lengths)))
            lengths = [numbers.count_digits(a), numbers.count_digits(b)]
        return self._write(a, b, lengths, rng)

    def least_tokens(self, size: Size) -> int:
        shorter, longer = sorted([size.length, size.second or size.length])
        return super().least_tokens(size) + (longer if self.config.zero_pad else shorter)

    def pose(self, problem: str) -> Sequences:
        operands = numbers.read_operands(problem, "+", "653+49")
        lengths = [np.array([operand.shape[1]]) for operand in operands]
        a, b = (numbers.pad_digits(operand, int(np.max(lengths))) for operand in operands)
        return self._write(a, b, lengths, None)

    def columns(self) -> Columns | None:
        if self.config.mirror_ids or self.config.extra_zero or not self.by_columns():
            return None
        return AdditionColumns()

    def _write(
        self, a: np.ndarray, b: np.ndarray, lengths: list[np.ndarray], rng: Generator | None, training: bool = False
    ) -> Sequences:
        """Write a + b and their sum. `lengths` has the digits of each operand. A typed problem has no `rng`."""
        longer = np.maximum(*lengths)
        total = numbers.propagate_carries(numbers.pad_digits(a + b, a.shape[1] + 1))
        counts = [longer, longer, longer + 1] if self.config.zero_pad else [*lengths, numbers.count_digits(total)]
        if self.config.extra_zero:
            a, b = (numbers.pad_digits(operand, total.shape[1]) for operand in (a, b))
            counts = [counts[0] + 1, counts[1] + 1, counts[2]]
        places = np.arange(1, total.shape[1] + 2)[None]  # the signs', then each digit's
        if self.config.mirror_ids:
            places = longer[:, None] + 3 - places
        hints = self.draw_hints(rng, longer + 1, training)
        left = self.number(a, counts[0], places[:, 1:], hints, answer=False)
        right = self.number(b, counts[1], places[:, 1:], hints, answer=False)
        result = self.number(total, counts[2], places[:, 1:], hints, answer=True)
        at_answer = self.config.equals_at_answer and self.config.reverse == "none"
        equals = self.sign("=", counts[2][:, None] + 2 if at_answer else places[:, :1])
        rng = rng if training else None  # tests get neither decoys nor spaces
        prompt = [*self.draw_decoys(rng, hints, longer + 1), left, self.sign("+", places[:, :1]), right, equals]
        return self.assemble(len(a), prompt, [result], rng)


def _chain_carries(rng: Generator, long: np.ndarray, short: np.ndarray, short_length: int) -> None:
    """Make a carry run through at least half the columns: through all in half of the examples.

    One example in eight is 99…9 + 1.
    """
    count, width = long.shape
    span = np.where(rng.random(count) < 0.5, width, rng.integers((width + 1) // 2, width, count, endpoint=True))
    start = rng.integers(0, np.minimum(width - span, short_length - 1), endpoint=True)
    column = np.arange(width) - start[:, None]
    short[:, -1] = np.minimum(short[:, -1], 8)  # so that the longer operand keeps its top digit
    short[column == 0] = rng.integers(1, 10, count)
    long[column == 0] = rng.integers(10 - short[column == 0], 10)
    passing = (column > 0) & (column < span[:, None])
    long[passing] = 9 - short[passing]
    nines = rng.random(count) < 1 / 8
    long[nines] = 9
    short[nines] = np.arange(width) == 0


class AdditionColumns(Columns):
    """Addition as a state machine. The state is the carry, and whether the operands may stop here."""

    inputs = "any two whole numbers, the shorter padded with zeros to the length of the longer"

    def starts(self) -> Iterable[tuple[str, Column]]:
        yield "", Column("+", "=", (0, "empty"))

    def after(self, state: Any) -> Iterable[Column]:
        carry, phase = state
        if phase == "done":
            return
        for a, b in product(range(10), repeat=2):
            carry_out, digit = divmod(a + b + carry, 10)
            phase_out = "whole" if a or b or phase == "empty" else "zeros"  # a number does not start with 0
            yield Column(f"{a}{b}", str(digit), (carry_out, phase_out))
        if phase == "whole":
            yield Column("", str(carry), (0, "done"))

    def ends(self, state: Any) -> bool:
        return state[1] == "done"

    def problem(self, header: str, columns: Sequence[Column]) -> str:
        pairs = [column.given for column in reversed(columns[1:-1])]
        return "+".join(numbers.strip_zeros("".join(pair[side] for pair in pairs)) for side in (0, 1))
