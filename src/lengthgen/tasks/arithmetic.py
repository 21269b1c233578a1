"""The ways of writing `a ∘ b = c` that addition and multiplication share."""

from dataclasses import replace
from typing import Annotated, Literal, Self

import numpy as np
from numpy.random import Generator
from pydantic import Field, model_validator

from lengthgen.config.spec import Count
from lengthgen.errors import InputError, OutOfRangeError
from lengthgen.ids import InputBounds
from lengthgen.tasks import numbers
from lengthgen.tasks.assembly import BuiltInTask, Segment, digit_segment, length_mask
from lengthgen.tasks.base import Size

_FIRST_HINT = 0x4E00
"""Hints past the Latin letters are shown as consecutive characters from here."""
_LETTERS = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ"


class Arithmetic(BuiltInTask):
    """Writes the numbers of an arithmetic task, in any order of digits and with or without hints."""

    class Config(BuiltInTask.Config):
        zero_pad: bool = True
        """Pad numbers with zeros to the length that the longest possible result needs."""
        reverse: Literal["answer", "all", "none"] = "answer"
        """Which numbers are written lowest digit first."""
        leading_zeros: bool = False
        """In training, give all operands one length and uniform digits, so that leading zeros are common."""
        index_hints: bool = False
        """Put a hint before each digit. Digits of one place share it."""
        hint_symbols: Count = 102
        """Ordered hint symbols. Each example uses a random contiguous slice."""
        wrap_hints: bool = False
        """Let a slice run from the last hint symbol round to the first."""
        test_hints: Literal["random", "first"] = "random"
        """Where a test's slice starts. The coupling paper's code takes the first hint."""
        decoy_hints: Annotated[int, Field(ge=0, le=1000)] = 0
        """In half the training batches, start each example with this many digits under hints that it does not use."""

        @property
        def most_places(self) -> int:
            """Digits of the longest result in training."""
            return self.train_length + 1

        @model_validator(mode="after")
        def _check_decoys(self) -> Self:
            if self.decoy_hints and not self.index_hints:
                raise InputError("decoys need index_hints = true", "decoy_hints")
            if self.decoy_hints and self.hint_symbols < self.most_places + 3:
                raise InputError(f"to leave a hint for decoys, the least is {self.most_places + 3}", "hint_symbols")
            return self

    unit = "digits"
    presentation_keys = frozenset(Config.model_fields)  # every option above

    def extra_names(self) -> list[str]:
        if not self.config.index_hints:
            return []
        if self.config.hint_symbols > 10_000:
            raise InputError("the most is 10,000", "hint_symbols")
        count = self.config.hint_symbols
        return [_LETTERS[n] if n < len(_LETTERS) else chr(_FIRST_HINT + n) for n in range(count)]

    def draw_hints(self, rng: Generator | None, columns: np.ndarray, training: bool) -> np.ndarray | None:
        """The hint of each example's lowest place, given how many places each has."""
        if not self.config.index_hints:
            return None
        symbols = self.config.hint_symbols
        if columns.max() > symbols:
            raise OutOfRangeError(f"{columns.max()} places are out of range of {symbols} hint symbols")
        if rng is None or (self.config.test_hints == "first" and not training):
            return np.zeros_like(columns)
        choices = np.full_like(columns, symbols) if self.config.wrap_hints else symbols - columns + 1
        return rng.integers(0, choices)

    def draw_decoys(self, rng: Generator | None, hints: np.ndarray | None, columns: np.ndarray) -> list[Segment]:
        """Hinted digits to put before a prompt, if any. `rng` is given in training.

        They show the model hints that no short example has together. The two next to an example's own are left out.
        """
        if rng is None or hints is None or not self.config.decoy_hints or rng.random() < 0.5:
            return []
        shape = (len(hints), self.config.decoy_hints)
        steps = rng.integers(columns[:, None] + 1, self.config.hint_symbols - 1, shape)
        return [digit_segment(rng.integers(0, 10, shape), 0).with_marks(self._hint_tokens(hints[:, None] + steps))]

    def _hint_tokens(self, hints: np.ndarray) -> np.ndarray:
        return self.vocabulary - self.config.hint_symbols + hints % self.config.hint_symbols

    def footprint(self, size: Size | None) -> InputBounds:
        footprint = super().footprint(size)
        if size is None and self.config.decoy_hints:  # a sampled batch may have none
            tokens = super().footprint(Size(self.config.train_length)).tokens + 2 * self.config.decoy_hints
            footprint = replace(footprint, tokens=tokens * (2 if self.config.spaces else 1))
        return footprint

    def number(
        self, digits: np.ndarray, counts: np.ndarray, places: np.ndarray, hints: np.ndarray | None, answer: bool
    ) -> Segment:
        """Write the lowest `counts` digits. `places` is for the widest number, lowest digit first."""
        width = digits.shape[1]
        segment = digit_segment(digits, places[..., :width], length_mask(counts, width))
        lowest_first = self.config.reverse == "all" or (answer and self.config.reverse == "answer")
        if not lowest_first:
            segment = segment.reversed()
        if hints is None:
            return segment
        marks = self._hint_tokens(hints[:, None] + np.arange(width))
        return segment.with_marks(marks if lowest_first else marks[:, ::-1])

    def answer(self, response: str) -> str:
        digits = response[1::2] if self.config.index_hints else response
        if not (digits.isascii() and digits.isdigit()):
            return response
        return numbers.strip_zeros(digits if self.config.reverse == "none" else digits[::-1])

    def by_columns(self) -> bool:
        """Whether the format writes each column's digit in turn, with nothing between."""
        return self.config.zero_pad and self.config.reverse != "none" and not self.config.index_hints
