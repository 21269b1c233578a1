"""Searches for the form of answer and the fewest taps under which a context has only one next character.

One tap of a sum says nothing until the others are there too. So the search starts from whole windows and from every two
taps, and moves by groups of taps as well as by single ones.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import accumulate, combinations, product
from typing import NamedTuple

import numpy as np

from lengthgen.discovery.evidence import SHORT, Case, tolerated
from lengthgen.discovery.forms import answer_forms
from lengthgen.discovery.scoring import Answers, Score, Verdicts
from lengthgen.tasks.rule import ANSWER, Alignment, AnswerForm, Tap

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
_Taps = frozenset[Tap]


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


def search(cases: Sequence[Case], grows: Sequence[bool], strict: bool) -> Alignments:
    """Find the alignments that fit the cases best. If `strict`, every pair must fit."""
    return _Search(_first(cases, _CHARACTERS), grows).run(strict)


def share_that_fits(cases: Sequence[Case], alignment: Alignment) -> float:
    """The share of the lines whose every character is the most common one in its context."""
    cases = _first(cases, _CHARACTERS)
    wrong = Answers(cases, alignment.form).verdicts(alignment.taps).wrong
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


def _cheapest(scores: dict[_Candidate, Score], weight: int) -> list[_Candidate]:
    """Sort candidates by the bits of their table, plus `weight` times the bits of their conflicts."""

    def cost(each: _Candidate) -> tuple[object, ...]:
        return round(scores[each].table_bits + weight * scores[each].conflict_bits), *_plainness(each)

    return sorted(scores, key=cost)


class _Search:
    """A beam search over sets of taps, in every form of answer at once."""

    def __init__(self, cases: Sequence[Case], grows: Sequence[bool]) -> None:
        self.cases = cases
        self.forms = answer_forms(cases)
        self.answers = [Answers(cases, form) for form in self.forms]
        self.long_fields = [field for field, flag in enumerate(grows) if flag]
        self.taps = _possible_taps(cases, grows)
        of_short_fields = frozenset(
            tap for tap in self.taps if not tap.moves and tap.from_right and not grows[tap.field]
        )
        self.bases = {frozenset(), of_short_fields}
        """A starting set reads either none of the short fields, or all their characters."""
        self.scores: dict[_Candidate, Score] = {}

    def run(self, strict: bool) -> Alignments:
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
        fitting = self._fitting(strict)
        ranked = _cheapest(self.scores, _CONFLICT_WEIGHTS[-1])
        nearest = next((each for each in ranked if self.scores[each].errors), ranked[0])
        exact = min((len(each.taps) for each in ranked if not self.scores[each].errors), default=MOST_TAPS + 1)
        return Alignments(None if fitting is None else self._alignment(fitting), self._alignment(nearest), exact)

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
        few = Answers(_first(self.cases, _FEW_CHARACTERS), form)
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

    def _fitting(self, strict: bool) -> _Candidate | None:
        """Take the smallest table that nearly all pairs fit, unless a larger one explains the others.

        A larger table hides wrong pairs in contexts of their own. It explains a pair only if other pairs agree with it.
        """
        copies = np.array([case.pair.copies for case in self.cases])
        allowed = 0 if strict else 1.5 * tolerated(case.pair for case in self.cases)  # a tie counts against both pairs
        chosen: tuple[_Candidate, Verdicts] | None = None
        fewest_errors = np.inf
        for candidate in sorted(self.scores, key=self._size):
            if self.scores[candidate].errors >= fewest_errors:
                continue
            fewest_errors = self.scores[candidate].errors
            found = self.answers[candidate.form].verdicts(candidate.taps)
            if copies[found.wrong].sum() <= allowed and (chosen is None or self._explains(candidate, found, *chosen)):
                chosen = candidate, found
        return None if chosen is None else chosen[0]

    def _explains(self, candidate: _Candidate, found: Verdicts, earlier: _Candidate, before: Verdicts) -> bool:
        """Whether a candidate confirms a quarter of the characters, or in another form the pairs, that were wrong."""
        if candidate.form == earlier.form:
            wrong = before.wrong_characters
            confirmed = found.confirmed_characters
        else:
            wrong = before.wrong
            confirmed = self.answers[candidate.form].whole_pairs(found.confirmed_characters)
        return bool((confirmed & wrong).sum() >= max(wrong.sum() / 4, 1))

    def _alignment(self, candidate: _Candidate) -> Alignment:
        return Alignment(self.forms[candidate.form], tuple(sorted(candidate.taps)))
