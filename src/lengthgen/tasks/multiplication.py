"""Multiplication of a long number by a short one.

token   $ 7 5 9 5 * 7 9 = 5 0 0 0 0 6 $      with multiplier_first:   $ 7 * 6 5 3 = 1 7 5 4 $
ID      0 3 4 5 6 7 5 6 7 6 5 4 3 2 1 0                               0 0 1 4 3 2 1 2 3 4 5 0
"""

from collections.abc import Iterable, Sequence
from typing import Annotated, Any

import numpy as np
from numpy.random import Generator
from pydantic import Field

from lengthgen.errors import InputError
from lengthgen.tasks import numbers
from lengthgen.tasks.assembly import Arithmetic
from lengthgen.tasks.base import Sequences, Size
from lengthgen.tasks.structure import Column, Columns


class Multiplication(Arithmetic):
    """A number of any length times one of one or two digits."""

    class Config(Arithmetic.Config):
        multiplier_digits: Annotated[int, Field(ge=1, le=2)] = 2
        """Digits of the short factor, which may start with zeros."""
        multiplier_first: bool = False
        """Write it right after BOS with ID 0, where sinks keep it in view, and use addition's IDs."""

        @property
        def most_places(self) -> int:
            return self.train_length + self.multiplier_digits

    symbols = "0123456789*="
    presentation_keys = Arithmetic.presentation_keys | {"multiplier_first"}

    def training_batch(self, rng: Generator, count: int) -> Sequences:
        lengths = self.draw_lengths(rng, count)
        long = numbers.draw(rng, lengths, lengths.max(), self.config.leading_zeros)
        return self._write(long, lengths, self._draw_multipliers(rng, count), rng, training=True)

    def test_batch(self, rng: Generator, count: int, size: Size, hard: bool) -> Sequences:
        lengths = np.full(count, size.length)
        long = numbers.draw(rng, lengths, size.length)
        short = self._draw_multipliers(rng, count)
        if hard:
            _chain_carries(rng, long, short)
        return self._write(long, lengths, short, rng)

    def pose(self, problem: str) -> Sequences:
        width = self.config.multiplier_digits
        long, short = numbers.read_operands(problem, "*x×X·", "653*7")
        if short.shape[1] > width:
            long, short = short, long
        if short.shape[1] > width:
            raise InputError(f"one factor must be below {10**width}: the model was trained on no others")
        return self._write(long, np.array([long.shape[1]]), numbers.pad_digits(short, width), None)

    def columns(self) -> Columns | None:
        fits = self.by_columns() and self.config.multiplier_first and self.config.multiplier_digits == 1
        return MultiplicationColumns() if fits else None

    def _draw_multipliers(self, rng: Generator, count: int) -> np.ndarray:
        return rng.integers(0, 10, (count, self.config.multiplier_digits))

    def _write(
        self, long: np.ndarray, lengths: np.ndarray, short: np.ndarray, rng: Generator | None, training: bool = False
    ) -> Sequences:
        """Write the factors and their product. `lengths` has the long factor's digits. A typed problem has no `rng`."""
        extra = short.shape[1]
        factor = short @ 10 ** np.arange(extra)
        product = numbers.propagate_carries(numbers.pad_digits(long * factor[:, None], long.shape[1] + extra))
        counts = lengths + extra if self.config.zero_pad else numbers.count_digits(product)
        places = np.arange(1, product.shape[1] + 2)[None]  # the signs', then each digit's
        if not self.config.multiplier_first:
            places = (lengths + extra + 2)[:, None] - places
        signs, places = places[:, :1], places[:, 1:]
        hints = self.draw_hints(rng, lengths + extra, training)
        short_places = np.zeros_like(places) if self.config.multiplier_first else places
        factors = [
            self.number(long, lengths, places, hints, answer=False),
            self.number(short, np.full_like(lengths, extra), short_places, hints, answer=False),
        ]
        left, right = factors[::-1] if self.config.multiplier_first else factors
        rng = rng if training else None  # tests get neither decoys nor spaces
        decoys = self.draw_decoys(rng, hints, lengths + extra)
        prompt = [*decoys, left, self.sign("*", signs), right, self.sign("=", signs)]
        result = self.number(product, counts, places, hints, answer=True)
        return self.assemble(len(long), prompt, [result], rng)


def _chain_carries(rng: Generator, long: np.ndarray, short: np.ndarray) -> None:
    """Make one carry cross every column: the digits of a fraction j/m, rounded up, times m give j 0 0 … 0."""
    count, width = long.shape
    short[:, 0] = rng.choice([3, 7, 9], count)  # m shares no factor with 10, so the digits of j/m repeat
    factor = short @ 10 ** np.arange(short.shape[1])
    remainder = rng.integers(factor // 10 + 1, factor)
    highest_first = long[:, ::-1]
    for place in range(min(width, 100)):  # their period is below m, which is below 100
        highest_first[:, place], remainder = np.divmod(10 * remainder, factor)
    for row, modulus in zip(highest_first, factor.tolist(), strict=True):
        period = next(steps for steps in range(1, modulus) if pow(10, steps, modulus) == 1)
        row[:] = np.resize(row[:period], width)
    long[:, 0] = np.minimum(long[:, 0] + 1, 9)


class MultiplicationColumns(Columns):
    """Multiplication as a state machine: the multiplier, the carry, and whether the long factor may stop."""

    inputs = "any whole number times one digit"

    def starts(self) -> Iterable[tuple[str, Column]]:
        for factor in range(10):
            yield str(factor), Column("*", "=", (factor, 0, "empty"))

    def after(self, state: Any) -> Iterable[Column]:
        factor, carry, phase = state
        if phase == "done":
            return
        for given in range(10):
            carry_out, digit = divmod(given * factor + carry, 10)
            phase_out = "whole" if given or phase == "empty" else "zeros"
            yield Column(str(given), str(digit), (factor, carry_out, phase_out))
        if phase == "whole":
            yield Column("", str(carry), (factor, 0, "done"))

    def ends(self, state: Any) -> bool:
        return state[2] == "done"

    def problem(self, header: str, columns: Sequence[Column]) -> str:
        return f"{''.join(column.given for column in reversed(columns[1:-1]))}*{header}"
