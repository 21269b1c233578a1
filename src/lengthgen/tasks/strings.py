"""Copy, reverse, and parity with the running XOR as scratchpad.

$ 3 8 1 7 = 3 8 1 7 $      $ 3 8 1 7 = 7 1 8 3 $      $ 1 1 0 1 = 1 0 0 1 $
0 2 3 4 5 1 2 3 4 5 0      0 1 2 3 4 5 4 3 2 1 0      0 2 3 4 5 1 2 3 4 5 0
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.random import Generator

from lengthgen.tasks import numbers
from lengthgen.tasks.assembly import FIRST_DIGIT, BuiltInTask, digit_segment
from lengthgen.tasks.base import Sequences, Size
from lengthgen.tasks.numbers import length_mask
from lengthgen.tasks.structure import Column, Columns


class Copy(BuiltInTask):
    """Repeat a string of digits. Hard examples are long runs of one symbol."""

    symbols = "0123456789="

    def training_batch(self, rng: Generator, count: int) -> Sequences:
        lengths = self.draw_lengths(rng, count)
        return self._write(rng.integers(0, len(self.symbols) - 1, (count, lengths.max())), lengths, rng)

    def test_batch(self, rng: Generator, count: int, size: Size, hard: bool) -> Sequences:
        string = rng.integers(0, len(self.symbols) - 1, (count, size.length))
        if hard:
            changes = rng.random(string.shape) < 2 / size.length
            string = np.take_along_axis(string, changes.cumsum(1) % size.length, 1)
        return self._write(string, np.full(count, size.length), None)

    def pose(self, problem: str) -> Sequences:
        text = numbers.read_string(problem, "".join(self.symbols[:-1]))
        return self._write(numbers.to_array(text), np.array([len(text)]), None)

    def columns(self) -> Columns:
        return CopyColumns()

    def _write(self, string: np.ndarray, lengths: np.ndarray, rng: Generator | None) -> Sequences:
        given = digit_segment(string, np.arange(string.shape[1]) + 2, length_mask(lengths, string.shape[1]))
        response = replace(given, tokens=self._respond(string) + FIRST_DIGIT)
        return self.assemble(len(string), [given, self.sign("=", 1)], [response], rng)

    def _respond(self, string: np.ndarray) -> np.ndarray:
        return string


class Reverse(Copy):
    """Write a string of digits backwards. Hard examples are long runs of one symbol."""

    def columns(self) -> Columns:
        return ReverseColumns()

    def _write(self, string: np.ndarray, lengths: np.ndarray, rng: Generator | None) -> Sequences:
        given = digit_segment(string, np.arange(string.shape[1]) + 1, length_mask(lengths, string.shape[1]))
        return self.assemble(len(string), [given, self.sign("=", lengths[:, None] + 1)], [given.reversed()], rng)


class Parity(Copy):
    """The running XOR of a string of bits; the last is the answer. Hard examples are long runs of one bit."""

    symbols = "01="
    unit = "bits"

    def answer(self, response: str) -> str:
        return response[-1:] if set(response) <= set("01") else response

    def columns(self) -> Columns:
        return ParityColumns()

    def _respond(self, string: np.ndarray) -> np.ndarray:
        return string.cumsum(1) % 2


class CopyColumns(Columns):
    """Copying as a state machine. The state is None before the first symbol, since a string is never empty."""

    inputs = "any string of one or more digits"

    def starts(self) -> Iterable[tuple[str, Column]]:
        yield "", Column("", "=", None)

    def after(self, state: Any) -> Iterable[Column]:
        return [Column(symbol, symbol, 0) for symbol in "0123456789"]

    def ends(self, state: Any) -> bool:
        return state is not None

    def problem(self, header: str, columns: Sequence[Column]) -> str:
        return "".join(column.given for column in (reversed(columns) if self.descending else columns))


class ReverseColumns(CopyColumns):
    """Reversing as a state machine: that of copying, with IDs that count down."""

    descending = True


class ParityColumns(CopyColumns):
    """Parity as a state machine. After the first bit, the state is the XOR so far."""

    inputs = "any string of one or more bits"

    def after(self, state: Any) -> Iterable[Column]:
        before = state or 0
        return [Column(str(bit), str(bit ^ before), bit ^ before) for bit in (0, 1)]
