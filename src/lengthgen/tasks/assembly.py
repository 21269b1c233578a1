"""Vectorized assembly of the built-in tasks' examples.

A batch is first written as if every example had the longest length. The tokens that a shorter one lacks
are then dropped, and the rest move left.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.random import Generator

from lengthgen.config.spec import Fraction
from lengthgen.ids import InputBounds
from lengthgen.tasks.base import Sequences, Size
from lengthgen.tasks.symbolic import BOUNDARY, Task

FIRST_DIGIT = 1
"""The token of the digit 0. A task that has digits lists them first among its symbols."""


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


def length_mask(counts: np.ndarray, width: int) -> np.ndarray:
    """Mark each row's first `counts` columns, as (batch, width)."""
    return np.arange(width) < counts[:, None]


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
