"""Vectorized assembly of the built-in tasks' examples, and the ways of writing `a ∘ b = c`.

A batch is first written as if every example had the longest length. The tokens that a shorter one lacks
are then dropped, and the rest move left.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Annotated, Any, Literal, Self

import numpy as np
from numpy.random import Generator
from pydantic import Field, model_validator

from lengthgen.config.spec import Count, Fraction
from lengthgen.errors import InputError, OutOfRangeError
from lengthgen.ids import InputBounds
from lengthgen.tasks import numbers
from lengthgen.tasks.base import Sequences, Size
from lengthgen.tasks.numbers import length_mask
from lengthgen.tasks.symbolic import BOUNDARY, Task

FIRST_DIGIT = 1
"""The token of the digit 0. A task that has digits lists them first among its symbols."""
_FIRST_HINT = 0x4E00
"""Hints past the Latin letters are shown as consecutive characters from here."""
_LETTERS = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ"


@dataclass
class Segment:
    """A stretch of tokens. Every array broadcasts to (batch, n)."""

    tokens: Any
    places: tuple[Any, ...]
    """One array for each level."""
    keep: Any = True
    digits: Any = False

    def reversed(self) -> "Segment":
        def flip(values: Any) -> Any:
            return np.flip(values, -1) if np.ndim(values) else values

        return Segment(flip(self.tokens), tuple(map(flip, self.places)), flip(self.keep), flip(self.digits))

    def with_marks(self, marks: Any) -> "Segment":
        """Put one of `marks` before each token. A mark shares its token's ID."""
        shape = np.shape(self.tokens)

        def weave(first: Any, second: Any) -> np.ndarray:
            return np.stack([np.broadcast_to(x, shape) for x in (first, second)], -1).reshape(shape[0], -1)

        places = tuple(weave(level, level) for level in self.places)
        return Segment(weave(marks, self.tokens), places, weave(self.keep, self.keep), weave(False, self.digits))


def digit_segment(digits: np.ndarray, places: Any, keep: Any = True) -> Segment:
    return Segment(digits + FIRST_DIGIT, (places,), keep, True)


class BuiltInTask(Task):
    """A task that writes a whole batch at once, from segments."""

    class Config(Task.Config):
        spaces: Fraction = 0.0
        """In training, the chance of a space before each token. Spaces are never predicted."""

    presentation_keys = Task.presentation_keys | {"spaces"}
    _tokens_per_cell = 2  # each is given, and written again

    @cached_property
    def names(self) -> list[str]:
        space = [" "] if self.config.spaces else []
        return [BOUNDARY, *self.symbols, *space, *self.extra_names()]

    def extra_names(self) -> list[str]:
        """The tokens that only some options need. They come last in the vocabulary."""
        return []

    def sign(self, symbol: str, *places: Any) -> Segment:
        return Segment(self.codes[symbol], places)

    def assemble(self, count: int, prompt: list[Segment], response: list[Segment], rng: Generator | None) -> Sequences:
        """Join the segments between BOS and EOS. `rng` is given in training, and draws the spaces."""
        boundary = Segment(0, (0,) * len(prompt[0].places))
        segments = [boundary, *prompt, *response, boundary]
        widths = [np.shape(segment.tokens)[-1] if np.ndim(segment.tokens) else 1 for segment in segments]
        ends = np.cumsum(widths).tolist()
        shape = (count, ends[-1])
        tokens = np.empty(shape, np.int64)
        places = np.empty((*shape, len(boundary.places)), np.int64)
        keep = np.empty(shape, bool)
        digits = np.empty(shape, bool)
        for segment, width, end in zip(segments, widths, ends, strict=True):
            columns = np.s_[:, end - width : end]
            tokens[columns] = segment.tokens
            keep[columns] = segment.keep
            digits[columns] = segment.digits
            for level, values in enumerate(segment.places):
                places[(*columns, level)] = values
        target = np.zeros(shape, bool)
        target[:, ends[len(prompt)] :] = True
        whole = _close_gaps(Sequences(tokens, keep, target, places, digits))
        return self._add_spaces(whole, rng) if rng is not None and self.config.spaces else whole

    def least_posed_tokens(self, problem: str) -> int:
        return 3 * sum(map(problem.count, self.symbols)) // 2  # a response is at least half as long as its problem

    def footprint(self, size: Size | None) -> InputBounds:
        footprint = super().footprint(size)
        if size is None and self.config.spaces:  # the draw may put a space everywhere
            footprint = replace(footprint, tokens=2 * super().footprint(Size(self.config.train_length)).tokens)
        return footprint

    def _add_spaces(self, whole: Sequences, rng: Generator) -> Sequences:
        assert whole.places is not None and whole.digits is not None
        tokens, real, target, places, digits = (
            np.repeat(x, 2, axis=1) for x in (whole.tokens, whole.real, whole.target, whole.places, whole.digits)
        )
        # Each token's copy becomes the space after it, and keeps its ID.
        tokens[:, 1::2] = self.codes[" "]
        target[:, 1::2] = digits[:, 1::2] = False
        real[:, 1:-1:2] = whole.real[:, 1:] & (rng.random(whole.real[:, 1:].shape) < self.config.spaces)
        real[:, -1] = False
        return _close_gaps(Sequences(tokens, real, target, places, digits))


def _close_gaps(gapped: Sequences) -> Sequences:
    """Drop the tokens that are not real, and move the others left."""
    keep = gapped.real
    if keep.all():
        return gapped
    counts = keep.sum(1)
    real = length_mask(counts, counts.max())

    def close(values: Any) -> np.ndarray:
        closed = np.zeros((*real.shape, *values.shape[2:]), values.dtype)
        closed[real] = values[keep]
        return closed

    return Sequences(close(gapped.tokens), real, close(gapped.target), close(gapped.places), close(gapped.digits))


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

    def _problem_tokens(self, examples: Sequences) -> np.ndarray:
        assert examples.digits is not None
        return np.where(examples.digits, examples.tokens, 0)  # hints are drawn at random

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
