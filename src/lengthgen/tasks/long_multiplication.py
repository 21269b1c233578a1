"""Multiplication of two long numbers, on a scratchpad that a stencil can read.

token   $  6  5  *  4  9  >  5  4  8  5  5  >  8  2  1  3  3  >  =  3  1  8  5  $
place   0  3  2  0  0  0  1  2  2  3  3  4  1  2  2  3  3  4  1  5  4  3  2  2  0
row     0  0  0  0  2  1  1  1  1  1  1  1  2  2  2  2  2  2  3  2  2  2  2  1  0
role    0  1  1  0  2  2  4  8  4  8  4  8  4  8  4  8  4  8  4 16 16 16 16 16  0

There is a row for each digit b of the second factor, from the lowest. It adds b times the first factor to the row above
less its lowest digit, and writes each digit of that sum followed by its carry: 585, and then 260 + 58 = 318. The
product is the last row, and then the lowest digit of each row above it.
"""

from collections.abc import Iterator
from itertools import product

import numpy as np
from numpy.random import Generator

from lengthgen.attention.stencil import ANY, Offset
from lengthgen.config.spec import Length
from lengthgen.tasks import numbers
from lengthgen.tasks.assembly import FIRST_DIGIT, BuiltInTask, Segment
from lengthgen.tasks.base import Sequences, Size
from lengthgen.tasks.numbers import length_mask
from lengthgen.tasks.structure import StencilContext
from lengthgen.tasks.symbolic import BOUNDARY

# The roles are powers of two, so that the difference of two roles names both.
_FIRST, _SECOND, _CARRY, _DIGIT, _PRODUCT = 1, 2, 4, 8, 16
_DIGITS = "0123456789"


class LongMultiplication(BuiltInTask):
    """The product of two long numbers, row by row. A second length is the second's. Hard ones are mostly nines."""

    class Config(BuiltInTask.Config):
        multiplier_digits: Length | None = None
        """The second factor's most digits in training, and its digits in a test. By default as for the first."""
        leading_zeros: bool = False
        """In training, let a factor start with zeros."""

    symbols = _DIGITS + "*>="
    unit = "digits"
    second_unit = "digits of the second factor"
    presentation_keys = BuiltInTask.presentation_keys | {"leading_zeros"}

    def cells(self, size: Size) -> int:
        return size.length * self._rows(size)

    def training_batch(self, rng: Generator, count: int) -> Sequences:
        most = self.config.multiplier_digits or self.config.train_length
        least = min(self.config.min_length, most)
        lengths = [self.draw_lengths(rng, count), self.draw_lengths(rng, count, least, most)]
        a, b = (numbers.draw(rng, each, each.max(), self.config.leading_zeros) for each in lengths)
        return self._write(a, b, lengths[0], lengths[1], rng)

    def test_batch(self, rng: Generator, count: int, size: Size, hard: bool) -> Sequences:
        lengths = np.full(count, size.length), np.full(count, self._rows(size))
        a, b = (numbers.draw(rng, each, each[0]) for each in lengths)
        if hard:
            a[rng.random(a.shape) < 0.8] = 9
            b[rng.random(b.shape) < 0.8] = 9
        return self._write(a, b, *lengths, None)

    def pose(self, problem: str) -> Sequences:
        a, b = numbers.read_operands(problem, "*x×X·", "653*49")
        self.least_tokens(Size(a.shape[1], b.shape[1]))  # refuses a scratchpad that is too large
        return self._write(a, b, np.array([a.shape[1]]), np.array([b.shape[1]]), None)

    def answer(self, response: str) -> str:
        last = response.rpartition("=")[2]
        return numbers.strip_zeros(last) if last.isdigit() else response

    def _stencil_rule(self) -> "MultiplicationRule | None":
        return None if self.config.spaces else MultiplicationRule()

    def _rows(self, size: Size) -> int:
        return size.second or self.config.multiplier_digits or size.length

    def _write(self, a: np.ndarray, b: np.ndarray, n: np.ndarray, m: np.ndarray, rng: Generator | None) -> Sequences:
        """Write the factors, which are lowest digit first and have `n` and `m` digits, and all that follows them."""
        count, height = b.shape
        width = a.shape[1] + 1
        digits, carries = _add_rows(numbers.pad_digits(a, width), b)
        place = np.arange(width) + 2
        row = np.arange(height) + 1
        in_row = length_mask(n + 1, width)

        # A row starts with ">", which stands for the carry into its lowest digit. Every digit follows its carry.
        cells = np.stack([carries, digits], -1) + FIRST_DIGIT
        cells[:, :, 0, 0] = self.codes[">"]
        kept = (length_mask(m, height)[:, :, None] & in_row[:, None])[..., None]
        grid = cells, place[:, None] - [1, 0], row[:, None, None], np.array([_CARRY, _DIGIT]), kept
        # The first ">" ends the prompt, and so is no part of the scratchpad.
        tokens, *ids, keep = (np.broadcast_to(x, cells.shape).reshape(count, -1)[:, 1:] for x in grid)
        scratchpad = Segment(tokens, tuple(ids), keep, tokens != self.codes[">"])

        def number(values: np.ndarray, keep: np.ndarray, *ids: np.ndarray | int) -> Segment:
            return Segment(values + FIRST_DIGIT, ids, keep, True).reversed()

        last = m[:, None]
        prompt = [
            number(a, length_mask(n, width - 1), place[:-1], 0, _FIRST),
            self.sign("*", 0, 0, 0),
            number(b, length_mask(m, height), 0, row, _SECOND),
            self.sign(">", 1, 1, _CARRY),
        ]
        response = [
            scratchpad,
            self.sign(">", 1, last + 1, _CARRY),
            self.sign("=", n[:, None] + 3, last, _PRODUCT),
            number(digits[np.arange(count), m - 1], in_row, place, last, _PRODUCT),
            number(digits[:, :, 0], length_mask(m - 1, height), 2, row, _PRODUCT),
        ]
        return self.assemble(count, prompt, response, rng)


def _add_rows(a: np.ndarray, b: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The digits of every row, and the carry into each, as (batch, rows, places). The top place of `a` is 0."""
    digits, carries = np.empty((2, len(a), b.shape[1], a.shape[1]), np.int64)
    above = np.zeros_like(a)
    for row in range(b.shape[1]):
        totals = a * b[:, row, None] + above
        digits[:, row] = numbers.propagate_carries(totals)
        carries[:, row] = (digits[:, row] - totals) % 10  # a carry is at most 9
        above[:, :-1] = digits[:, row, 1:]
    return digits, carries


class MultiplicationRule:
    """The stencil of the scratchpad, and every context that it shows."""

    offsets: list[Offset] = [
        # After a carry: the next digit of the first factor, the row's digit of the second, and the digit to add.
        [1, ANY, _FIRST - _CARRY],
        [ANY, 0, _SECOND - _CARRY],
        [2, -1, _DIGIT - _CARRY],
        # After a digit: the same two digits of the factors, and the carry that went into it.
        [0, ANY, _FIRST - _DIGIT],
        [ANY, 0, _SECOND - _DIGIT],
        [-1, 0, _CARRY - _DIGIT],
        # In the product: the next lower digit of the row, and the digit in the row above.
        [-1, 0, _DIGIT - _PRODUCT],
        [0, -1, _DIGIT - _PRODUCT],
    ]

    inputs = "any two whole numbers"

    def problem(self, prompt: str) -> str:
        return prompt.removesuffix(">")

    def contexts(self) -> Iterator[StencilContext]:
        for b in _DIGITS:
            yield from _in_rows(b, [""])
            yield from _in_rows(b, list(_DIGITS))
        for a, added in product(_DIGITS, _DIGITS):
            yield _after_carry(">", a, "", added, "=")
        for lower in _DIGITS:
            yield _in_product("=", lower, "", lower)
        for token, lower, up in product(_DIGITS, ["", *_DIGITS], ["", *_DIGITS]):
            yield _in_product(token, lower, up, lower or up or BOUNDARY)


def _in_rows(b: str, above: list[str]) -> Iterator[StencilContext]:
    """Every context of the rows that multiply by `b`, whatever the first factor, and whichever digits they add.

    A cell depends on earlier cells through its carry alone, so the search ends when no new carry appears.
    """
    carries = [">"]
    for carry in carries:
        for a, added in product(_DIGITS, above):
            total = int(a) * int(b) + int(added or 0) + (0 if carry == ">" else int(carry))
            out, digit = map(str, divmod(total, 10))
            yield _after_carry(carry, a, b, added, digit)
            yield _after_digit(digit, a, b, carry, out)
            if out not in carries:
                carries.append(out)
    for carry in carries[1:]:  # past the first factor, the last carry is the row's top digit
        yield _after_carry(carry, "", b, "", carry)
        yield _after_digit(carry, "", b, carry, ">")


def _after_carry(token: str, a: str, b: str, added: str, expected: str) -> StencilContext:
    return StencilContext(token, (a, b, added, "", "", "", "", ""), expected)


def _after_digit(token: str, a: str, b: str, carry: str, expected: str) -> StencilContext:
    return StencilContext(token, ("", "", "", a, b, carry, "", ""), expected)


def _in_product(token: str, lower: str, up: str, expected: str) -> StencilContext:
    return StencilContext(token, ("", "", "", "", "", "", lower, up), expected)
