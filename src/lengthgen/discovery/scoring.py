"""Measures, over arrays, how well a set of taps decides the characters of some answers."""

from collections.abc import Iterable, Sequence
from functools import cache
from typing import NamedTuple

import numpy as np

from lengthgen.discovery.evidence import Case
from lengthgen.tasks.rule import ANSWER, BLANK, AnswerForm, Tap

_CHARACTER_BITS = np.uint64(21)
"""Enough for any code point."""
_MANY_COPIES = 5


class Score(NamedTuple):
    """What a table of one set of taps' contexts costs."""

    contexts: int
    errors: int
    """The characters that are not the most common one in their context."""
    table_bits: float
    conflict_bits: float
    """What it takes to say which character follows, where a context has several."""


class Verdicts(NamedTuple):
    """How the pairs fare under one set of taps."""

    wrong: np.ndarray
    """For each pair, whether some character is not the single most common one in its context."""
    wrong_characters: np.ndarray
    confirmed_characters: np.ndarray
    """For each character, whether it is the most common one, and another pair or many copies of its own agree."""


class Answers:
    """The characters of some answers in one form, ends included, with what any tap reads for each."""

    def __init__(self, cases: Sequence[Case], form: AnswerForm) -> None:
        written = [case.written(form) for case in cases]
        sizes = np.array([len(text) + 1 for text in written])
        self._starts = sizes.cumsum() - sizes
        # These have an entry for each character.
        self._pair = np.arange(len(cases)).repeat(sizes)
        self._place = np.arange(sizes.sum()) - self._starts[self._pair]
        self._unwritable = np.array([not case.is_writable(form) for case in cases])[self._pair]
        self._repeated = np.array([case.pair.copies >= _MANY_COPIES for case in cases])[self._pair]

        fields = zip(*(case.fields for case in cases), strict=True)
        self._texts = {field: _joined(texts) for field, texts in enumerate(fields)} | {ANSWER: _joined(written)}
        self._read = cache(self._read_tap)
        self._targets = self._read(Tap(ANSWER, 0))
        self._bits = float(np.log2(len(np.unique(self._targets)) + 1))

    def _read_tap(self, tap: Tap) -> np.ndarray:
        """The code point that a tap reads for each character."""
        points, starts, lengths = self._texts[tap.field]
        length = lengths[self._pair]
        at = tap.offset + self._place if tap.moves else tap.offset
        index = starts[self._pair] + (length - 1 - at if tap.from_right else at)
        return points[np.where((at >= 0) & (at < length), index, -1)]

    def _cells(self, taps: Iterable[Tap]) -> np.ndarray:
        """A hash of each character's context in the high bits, and the character in the low ones."""
        hashed = np.zeros(len(self._pair), np.uint64)
        for tap in taps:
            hashed += self._read(tap) * _multiplier(tap)
        return hashed >> _CHARACTER_BITS << _CHARACTER_BITS | self._targets

    def score(self, taps: Iterable[Tap]) -> Score:
        cells = np.sort(self._cells(taps))
        firsts = _firsts(cells)
        counts = np.diff(firsts, append=len(cells))
        contexts = _firsts(cells[firsts] >> _CHARACTER_BITS)
        totals = np.add.reduceat(counts, contexts)
        errors = len(cells) - int(np.maximum.reduceat(counts, contexts).sum()) + int(self._unwritable.sum())
        entropy = totals @ np.log2(totals) - counts @ np.log2(counts)
        conflict_bits = entropy + (len(counts) - len(contexts)) * self._bits
        return Score(len(contexts), errors, len(contexts) * self._bits, conflict_bits)

    def verdicts(self, taps: Iterable[Tap]) -> Verdicts:
        cells, cell_of, counts = np.unique(self._cells(taps), return_inverse=True, return_counts=True)
        contexts = _firsts(cells >> _CHARACTER_BITS)
        sizes = np.diff(contexts, append=len(cells))
        leads = counts == np.maximum.reduceat(counts, contexts).repeat(sizes)
        untied = np.add.reduceat(leads.astype(int), contexts).repeat(sizes) == 1
        right = (leads & untied)[cell_of] & ~self._unwritable
        confirmed = right & ((counts[cell_of] > 1) | self._repeated)
        return Verdicts(~self.whole_pairs(right), ~right, confirmed)

    def whole_pairs(self, flags: np.ndarray) -> np.ndarray:
        """For each pair, whether all its characters have a flag."""
        return np.logical_and.reduceat(flags, self._starts)


def _joined(texts: Sequence[str]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The code points of all texts with a blank at the end, and the start and the length of each text."""
    lengths = np.array(list(map(len, texts)))
    points = np.frombuffer(("".join(texts) + BLANK).encode("utf-32-le"), "<u4")
    return points, lengths.cumsum() - lengths, lengths


def _firsts(ordered: np.ndarray) -> np.ndarray:
    """The index at which each run of equal values starts."""
    return np.flatnonzero(np.concatenate([[True], ordered[1:] != ordered[:-1]]))


@cache
def _multiplier(tap: Tap) -> np.uint64:
    """A fixed random odd number for each tap, so that a weighted sum of code points is a hash of the context."""
    key = [tap.field - ANSWER, abs(tap.offset), tap.offset < 0, tap.from_right, tap.moves]
    return np.random.SeedSequence(list(map(int, key))).generate_state(1, np.uint64)[0] | np.uint64(1)
