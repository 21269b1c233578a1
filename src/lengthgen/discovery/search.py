"""Searches for the form of answer and the fewest taps under which a context has only one next character.

One tap of a sum says nothing until the others are there too. So the search starts from whole windows and from every two
taps, and moves by groups of taps as well as by single ones.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cache
from itertools import accumulate, combinations, product
from typing import NamedTuple

import numpy as np

from lengthgen.discovery.evidence import SHORT, Case, Evidence, tolerated
from lengthgen.discovery.forms import answer_forms
from lengthgen.tasks.rule import ANSWER, BLANK, Alignment, AnswerForm, Tap

REACH = 4
"""The farthest that a tap lies from the place that is being written."""
MOST_TAPS = 8
_CHARACTERS = 200_000
"""How many characters of answers a set of taps is scored on."""
_FEW_CHARACTERS = 15_000
"""The same, while every two taps are tried."""
_CONFLICT_WEIGHTS = (1, 10)
"""Each weight has a beam. The first prefers a small table, and the second few conflicts."""
_BEAM = 2
_ROUNDS = 10
_CHARACTER_BITS = np.uint64(21)
"""Enough for any code point."""
_Taps = frozenset[Tap]


class _Score(NamedTuple):
    """What a table of one set of taps' contexts costs."""

    contexts: int
    errors: int
    """The characters that are not the most common one in their context."""
    table_bits: float
    conflict_bits: float
    """What it takes to say which character follows, where a context has several."""


class _Verdicts(NamedTuple):
    """How the pairs fare under one set of taps."""

    wrong: np.ndarray
    """For each pair, whether some character is not the single most common one in its context."""
    wrong_characters: np.ndarray
    confirmed_characters: np.ndarray
    """For each character, whether it is the most common one, and another pair or many copies of its own agree."""


class _Answers:
    """The characters of some answers in one form, ends included, with what any tap reads for each."""

    def __init__(self, cases: Sequence[Case], form: AnswerForm) -> None:
        written = [case.written(form) for case in cases]
        sizes = np.array([len(text) + 1 for text in written])
        self._starts = sizes.cumsum() - sizes
        # These have an entry for each character.
        self._pair = np.arange(len(cases)).repeat(sizes)
        self._place = np.arange(sizes.sum()) - self._starts[self._pair]
        self._unwritable = np.array([not case.is_writable(form) for case in cases])[self._pair]
        self._repeated = np.array([case.pair.is_repeated for case in cases])[self._pair]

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

    def score(self, taps: Iterable[Tap]) -> _Score:
        cells = np.sort(self._cells(taps))
        firsts = _firsts(cells)
        counts = np.diff(firsts, append=len(cells))
        contexts = _firsts(cells[firsts] >> _CHARACTER_BITS)
        totals = np.add.reduceat(counts, contexts)
        errors = len(cells) - int(np.maximum.reduceat(counts, contexts).sum()) + int(self._unwritable.sum())
        entropy = totals @ np.log2(totals) - counts @ np.log2(counts)
        conflict_bits = entropy + (len(counts) - len(contexts)) * self._bits
        return _Score(len(contexts), errors, len(contexts) * self._bits, conflict_bits)

    def verdicts(self, taps: Iterable[Tap]) -> _Verdicts:
        cells, cell_of, counts = np.unique(self._cells(taps), return_inverse=True, return_counts=True)
        contexts = _firsts(cells >> _CHARACTER_BITS)
        sizes = np.diff(contexts, append=len(cells))
        leads = counts == np.maximum.reduceat(counts, contexts).repeat(sizes)
        untied = np.add.reduceat(leads.astype(int), contexts).repeat(sizes) == 1
        right = (leads & untied)[cell_of] & ~self._unwritable
        confirmed = right & ((counts[cell_of] > 1) | self._repeated)
        return _Verdicts(~self.whole_pairs(right), ~right, confirmed)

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


class _Candidate(NamedTuple):
    form: int
    """An index into the forms, of which the plainest come first."""
    taps: _Taps


class Alignments(NamedTuple):
    """What a search has found."""

    fitting: Alignment | None
    """The alignment with the fewest contexts that nearly all pairs fit."""
    nearest: Alignment
    """Of the alignments with a conflict, the one that best joins few conflicts with a small table."""
    fewest_exact: int
    """The fewest taps under which no two pairs conflict, or more than `MOST_TAPS`."""


def share_that_fits(cases: Sequence[Case], alignment: Alignment) -> float:
    """The share of the lines whose every character is the most common one in its context."""
    cases = _first(cases, _CHARACTERS)
    wrong = _Answers(cases, alignment.form).verdicts(alignment.taps).wrong
    return float(np.average(~wrong, weights=[case.pair.copies for case in cases]))


def _first(cases: Sequence[Case], characters: int) -> Sequence[Case]:
    """The first cases, up to about this many characters."""
    totals = accumulate(max(len(case.pair.answer), case.length) + 1 for case in cases)
    return cases[: sum(total <= characters for total in totals) + 1]


def _possible_taps(cases: Sequence[Case], grows: Sequence[bool]) -> list[Tap]:
    """Every tap that the search may choose."""
    sizes = np.quantile([list(map(len, case.fields)) for case in cases], 0.98, axis=0, method="higher").tolist()
    taps = [Tap(ANSWER, -back) for back in range(1, REACH + 1)]
    for field, from_right in product(range(len(grows)), (False, True)):
        if grows[field]:
            taps += [Tap(field, offset, from_right) for offset in range(-REACH, REACH + 1)]
        elif sizes[field] <= SHORT:
            taps += [Tap(field, offset, from_right) for offset in range(-REACH, 1)]
        if from_right or sizes[field] > 1:  # a single character is the same from both ends
            places = 1 if grows[field] else min(sizes[field], MOST_TAPS // 2)
            taps += [Tap(field, place, from_right, moves=False) for place in range(places)]
    return taps


def _plainness(candidate: _Candidate) -> tuple[object, ...]:
    """A key that puts few and near taps first. It leaves no ties, so no result depends on the order of a set."""
    taps = candidate.taps
    return len(taps), sum(abs(tap.offset) for tap in taps), candidate.form, sorted(taps)


def _cheapest(scores: dict[_Candidate, _Score], weight: int) -> list[_Candidate]:
    """Sort candidates by the bits of their table, plus `weight` times the bits of their conflicts."""

    def cost(each: _Candidate) -> tuple[object, ...]:
        return round(scores[each].table_bits + weight * scores[each].conflict_bits), *_plainness(each)

    return sorted(scores, key=cost)


class Search:
    """A beam search over sets of taps, in every form of answer at once."""

    def __init__(self, evidence: Evidence) -> None:
        grows = evidence.grows
        self.cases = _first(evidence.cases, _CHARACTERS)
        self.forms = answer_forms(self.cases)
        self.answers = [_Answers(self.cases, form) for form in self.forms]
        self.long_fields = [field for field, flag in enumerate(grows) if flag]
        self.taps = _possible_taps(self.cases, grows)
        of_short_fields = [tap for tap in self.taps if not tap.moves and tap.from_right and not grows[tap.field]]
        self.bases = {frozenset(), frozenset(of_short_fields)}
        """A starting set reads either none of the short fields, or all their characters."""
        self.scores: dict[_Candidate, _Score] = {}

    def run(self, strict: bool) -> Alignments:
        """Find the alignments that fit the cases best. If `strict`, every pair must fit."""
        for number, form in enumerate(self.forms):
            self._score(number, [*self._windows(), *self._best_twos(form)])
        expanded: set[_Candidate] = set()
        for _ in range(_ROUNDS):
            fresh = self._beam() - expanded
            if not fresh:
                break
            expanded |= fresh
            for candidate in fresh:
                self._score(candidate.form, self._moves(candidate.taps))
        fitting = self._simplest_fitting(strict)
        ranked = _cheapest(self.scores, _CONFLICT_WEIGHTS[-1])
        nearest = next((each for each in ranked if self.scores[each].errors), ranked[0])
        exact = min((len(each.taps) for each in ranked if not self.scores[each].errors), default=MOST_TAPS + 1)
        return Alignments(fitting, self._alignment(nearest), exact)

    def _score(self, form: int, sets: Iterable[_Taps]) -> None:
        for taps in sets:
            candidate = _Candidate(form, taps)
            if 0 < len(taps) <= MOST_TAPS and candidate not in self.scores:
                self.scores[candidate] = self.answers[form].score(taps)

    def _beam(self) -> set[_Candidate]:
        """The candidate with the fewest errors, and the cheapest under each weight."""
        beam = {min(self.scores, key=lambda each: (self.scores[each].errors, self._size(each)))}
        for weight in _CONFLICT_WEIGHTS:
            beam.update(_cheapest(self.scores, weight)[:_BEAM])
        return beam

    def _size(self, candidate: _Candidate) -> tuple[object, ...]:
        return self.scores[candidate].contexts, *_plainness(candidate)

    def _across(self, offsets: Iterable[int], from_right: bool) -> _Taps:
        """A tap at each of these offsets in every long field."""
        return frozenset(Tap(field, offset, from_right) for field, offset in product(self.long_fields, offsets))

    def _windows(self) -> Iterator[_Taps]:
        """The same few neighbouring places of every long field, with and without the answer's last character."""
        spans = [range(low, low + width) for width in (1, 2, 3) for low in range(-2, 4 - width)]
        for base, span, from_right in product(self.bases, spans, (False, True)):
            window = base | self._across(span, from_right)
            yield window
            yield window | {Tap(ANSWER, -1)}

    def _best_twos(self, form: AnswerForm) -> list[_Taps]:
        """The three best sets of two taps, judged on few characters because there are so many sets."""
        few = _Answers(_first(self.cases, _FEW_CHARACTERS), form)
        twos = [base.union(two) for base, two in product(self.bases, combinations(self.taps, 2))]
        scores = {_Candidate(0, taps): few.score(taps) for taps in twos if len(taps) <= SHORT + 1}
        return [candidate.taps for candidate in _cheapest(scores, 1)[:3]]

    def _moves(self, taps: _Taps) -> Iterator[_Taps]:
        """Yield the sets that are one step of the search away."""
        yield from (taps ^ {tap} for tap in self.taps)
        for offset, from_right in product(range(-REACH, REACH + 1), (False, True)):
            yield taps | self._across([offset], from_right)
            yield taps - self._across([offset], from_right)
        for back in (1, 2):  # a carry follows from what an earlier character read, and from that character
            earlier = {replace(tap, offset=tap.offset - back) for tap in taps if tap.moves and tap.field != ANSWER}
            yield taps | {Tap(ANSWER, -back), *(tap for tap in earlier if tap.offset >= -REACH)}

    def _simplest_fitting(self, strict: bool) -> Alignment | None:
        """The fitting alignment, once its taps have been tried in every form, both whole and without each one.

        The beam may never have scored those, and a needless tap splits the table into contexts that few pairs show.
        """
        tried: set[_Taps] = set()
        while True:
            chosen = self._fitting(strict)
            if chosen is None:
                return None
            if chosen.taps in tried:
                return self._alignment(chosen)
            tried.add(chosen.taps)
            for form in range(len(self.forms)):
                self._score(form, [chosen.taps, *(chosen.taps - {tap} for tap in chosen.taps)])

    def _fitting(self, strict: bool) -> _Candidate | None:
        """Take the smallest table that nearly all pairs fit, unless a larger one explains the others.

        A larger table hides wrong pairs in contexts of their own. It explains a pair only if other pairs agree with it.
        """
        copies = np.array([case.pair.copies for case in self.cases])
        allowed = 0 if strict else 1.5 * tolerated(case.pair for case in self.cases)  # a tie counts against both pairs
        chosen: tuple[_Candidate, _Verdicts] | None = None
        fewest_errors = np.inf
        for candidate in sorted(self.scores, key=self._size):
            if self.scores[candidate].errors >= fewest_errors:
                continue
            fewest_errors = self.scores[candidate].errors
            found = self.answers[candidate.form].verdicts(candidate.taps)
            if copies[found.wrong].sum() <= allowed and (chosen is None or self._explains(candidate, found, *chosen)):
                chosen = candidate, found
        return None if chosen is None else chosen[0]

    def _explains(self, candidate: _Candidate, found: _Verdicts, earlier: _Candidate, before: _Verdicts) -> bool:
        """Whether a candidate confirms a quarter of the characters, or in another form the pairs, that were wrong."""
        if candidate.taps == earlier.taps:  # with no further tap to hide a pair behind, it is enough that more fit
            return bool(found.wrong.sum() < before.wrong.sum())
        if candidate.form == earlier.form:
            wrong = before.wrong_characters
            confirmed = found.confirmed_characters
        else:
            wrong = before.wrong
            confirmed = self.answers[candidate.form].whole_pairs(found.confirmed_characters)
        return bool((confirmed & wrong).sum() >= max(wrong.sum() / 4, 1))

    def _alignment(self, candidate: _Candidate) -> Alignment:
        return Alignment(self.forms[candidate.form], tuple(sorted(candidate.taps)))
