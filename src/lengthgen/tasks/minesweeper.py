"""The minesweeper generator: keep each mine, and count the mines around each empty cell.

token    $ M E E E E M = M 2 1 1 2 M $
column   0 2 3 4 2 3 4 1 2 3 4 2 3 4 0
row      0 2 2 2 3 3 3 1 2 2 2 3 3 3 0
"""

import re
from itertools import product

import numpy as np
from numpy.random import Generator

from lengthgen.errors import InputError, shorten
from lengthgen.tasks import numbers
from lengthgen.tasks.assembly import FIRST_DIGIT, BuiltInTask, Segment
from lengthgen.tasks.base import Sequences, Size
from lengthgen.tasks.numbers import length_mask

_MARK = "/"
_DENSITY = (0.10, 0.25)
_HARD_DENSITY = (0.25, 0.5)
"""The range from which each board draws its share of mines."""


class Minesweeper(BuiltInTask):
    """Fill in a board's counts. A length is a side; a second length sets the height. Hard boards are dense."""

    class Config(BuiltInTask.Config):
        row_marks: bool = False
        """Start each row of the response with a mark whose ID lies beside its first cell. Not in the paper."""

    symbols = "012345678ME="
    unit = "cells a side"
    second_unit = "rows"
    presentation_keys = BuiltInTask.presentation_keys | {"row_marks"}

    def extra_names(self) -> list[str]:
        return [_MARK] if self.config.row_marks else []

    def answer(self, response: str) -> str:
        return response.removeprefix(_MARK)

    def cells(self, size: Size) -> int:
        return size.length * (size.second or size.length)

    def training_batch(self, rng: Generator, count: int) -> Sequences:
        widths, heights = self.draw_lengths(rng, count), self.draw_lengths(rng, count)
        return self._write(_draw(rng, count, heights.max(), widths.max(), _DENSITY), heights, widths, rng)

    def test_batch(self, rng: Generator, count: int, size: Size, hard: bool) -> Sequences:
        height, width = size.second or size.length, size.length
        mines = _draw(rng, count, height, width, _HARD_DENSITY if hard else _DENSITY)
        return self._write(mines, np.full(count, height), np.full(count, width), None)

    def pose(self, problem: str) -> Sequences:
        rows = re.split(r"[\s/,]+", numbers.strip_problem(problem).upper())
        if not rows[0] or len(set(map(len, rows))) > 1 or set("".join(rows)) - set("ME"):
            raise InputError(f"expected rows of M and E of one length, as in MEE/EEM, not {shorten(problem)!r}")
        mines = np.array([[[cell == "M" for cell in row] for row in rows]])
        return self._write(mines, np.array([len(rows)]), np.array([len(rows[0])]), None)

    def _write(self, mines: np.ndarray, heights: np.ndarray, widths: np.ndarray, rng: Generator | None) -> Sequences:
        count, height, width = mines.shape
        inside = length_mask(heights, height)[:, :, None] & length_mask(widths, width)[:, None, :]
        framed = np.pad(mines & inside, ((0, 0), (1, 1), (1, 1))).astype(np.int64)
        around = sum(framed[:, y : y + height, x : x + width] for y, x in product(range(3), repeat=2))

        def board(empty: np.ndarray | int, marked: bool) -> Segment:
            """Write a board row by row, each row after a mark in column 1."""
            tokens = np.where(mines, self.codes["M"], empty)
            tokens = np.pad(tokens, ((0, 0), (0, 0), (1, 0)), constant_values=self.codes.get(_MARK, 0))
            keep = np.concatenate([inside[:, :, :1] & marked, inside], 2)
            rows, columns = np.divmod(np.arange(height * (width + 1)), width + 1)
            return Segment(tokens.reshape(count, -1), (columns + 1, rows + 2), keep.reshape(count, -1))

        given = board(self.codes["E"], marked=False)
        solved = board(around + FIRST_DIGIT, marked=self.config.row_marks)
        return self.assemble(count, [given, self.sign("=", 1, 1)], [solved], rng)


def _draw(rng: Generator, count: int, height: int, width: int, density: tuple[float, float]) -> np.ndarray:
    return rng.random((count, height, width)) < rng.uniform(*density, (count, 1, 1))
