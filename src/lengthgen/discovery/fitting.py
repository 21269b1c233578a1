"""Fills a rule's table from the pairs, sets aside the pairs that break it, and estimates what is still unseen."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from lengthgen.discovery.completion import Completion, complete
from lengthgen.discovery.evidence import Case, Evidence, Known
from lengthgen.tasks.rule import BLANK, Alignment, Rule

_MOST_VOTES = 3
"""A pair counts at most this often, however many copies the file has."""


class Reading(NamedTuple):
    """A pair under one alignment."""

    case: Case
    written: str
    contexts: list[str]

    def entries(self) -> Iterator[tuple[str, str]]:
        """Each context with the character that follows it. A blank ends the answer."""
        return zip(self.contexts, self.written + BLANK, strict=True)

    def breaks(self, table: dict[str, str]) -> bool:
        return any(table.get(context, character) != character for context, character in self.entries())


def read(cases: Sequence[Case], alignment: Alignment) -> list[Reading]:
    """Write each answer in the alignment's form, if the form can hold it, and find its contexts."""
    readings = []
    for case in cases:
        if case.is_writable(alignment.form):
            written = case.written(alignment.form)
            readings.append(Reading(case, written, alignment.contexts(case.fields, written)))
    return readings


@dataclass
class Coverage:
    """Good and Turing's estimate: a context is new about as often as one that the pairs show only once."""

    inner: float
    """The chance for a character whose taps all read something."""
    at_ends: float
    """How many new contexts an answer meets where some tap reads past the end of its text."""
    inner_length: float
    """How many characters of the first kind an answer of the pairs has."""
    restored: tuple[float, float]
    """The share of new contexts of each kind that are inferred rightly."""

    def chance(self, length: float | None = None, inferring: bool = False) -> float:
        """The chance that an input meets a new context. Its length is by default like those of the pairs."""
        inner = self.inner * (self.inner_length if length is None else length)
        at_ends = self.at_ends
        if inferring:
            inner *= 1 - self.restored[0]
            at_ends *= 1 - self.restored[1]
        return -math.expm1(-(inner + at_ends))


@dataclass
class Fit:
    """A rule with the evidence for it."""

    rule: Rule
    readings: list[Reading]
    """The pairs that the rule was made from."""
    exceptions: list[Known]
    """The pairs that contradict the rule, held-out ones included."""
    coverage: Coverage
    fault_rate: float
    """The number of exceptions per character of all answers."""
    repeats: int
    """How often a context whose taps all read something was met again, with the same character."""


def fit(evidence: Evidence, alignment: Alignment) -> Fit | None:
    """Make the rule that most pairs follow under an alignment. None if no pair is left to make it from."""
    searched = read(evidence.cases, alignment)
    readings = searched
    while True:  # a wrong pair may have put wrong entries in the table, so it is made again without that pair
        if not readings:
            return None
        table, counts, completion = _tabulate(readings)
        sound = [reading for reading in readings if not reading.breaks(table)]
        if len(sound) == len(readings):
            break
        readings = sound

    rule = _rule(evidence, alignment, readings, table, completion)
    everything = searched + read(evidence.held_out, alignment)
    whole_table = completion.inferred | table
    exceptions = [reading.case.pair for reading in everything if reading.breaks(whole_table)]
    exceptions += [case.pair for case in evidence.all_cases if not case.is_writable(alignment.form)]
    exceptions += evidence.misfits
    fault_rate = len(exceptions) / sum(len(reading.contexts) for reading in everything)

    inner = [count for context, count in counts.items() if BLANK not in context]
    at_ends = [count for context, count in counts.items() if BLANK in context]
    coverage = Coverage(
        inner=inner.count(1) / sum(inner) if inner else 1.0,  # with none, the taps span more than any pair does
        at_ends=at_ends.count(1) / len(readings),
        inner_length=sum(inner) / len(readings),
        restored=completion.restored,
    )
    return Fit(rule, readings, exceptions, coverage, fault_rate, repeats=sum(inner) - len(inner))


def _rule(
    evidence: Evidence, alignment: Alignment, readings: list[Reading], table: dict[str, str], completion: Completion
) -> Rule:
    by_field = list(zip(*(reading.case.fields for reading in readings), strict=True))
    sizes = [max(map(len, texts)) for texts in by_field]
    return Rule(
        evidence.template,
        alignment,
        alphabets=tuple("".join(sorted(set("".join(texts)))) for texts in by_field),
        limits=tuple(None if grows else size for size, grows in zip(sizes, evidence.grows, strict=True)),
        overhang=max(0, *(len(reading.written) - reading.case.length for reading in readings)),
        shown=_as_text(table),
        inferred=_as_text(completion.inferred),
    )


def _tabulate(readings: list[Reading]) -> tuple[dict[str, str], Counter[str], Completion]:
    """Return the most common character of each context, how often each context is met, and what that table implies.

    Similar rows outvote one pair. Where two characters still tie, the entry is "", which both pairs then break.
    """
    votes: Counter[tuple[str, str]] = Counter()
    for reading in readings:
        for _ in range(min(reading.case.pair.copies, _MOST_VOTES)):
            votes.update(reading.entries())
    counts = Counter(context for reading in readings for context in reading.contexts)
    table = {context: character for (context, character), _ in reversed(votes.most_common())}
    completion = complete(table, [counts[context] for context in table])
    for context, character in completion.disputed.items():
        if votes[context, table[context]] <= votes[context, character] + 1:
            table[context] = character
    for (context, character), count in votes.items():
        if character != table[context] and count == votes[context, table[context]]:
            table[context] = ""
    return table, counts, completion


def _as_text(table: dict[str, str]) -> str:
    return "".join(context + character for context, character in sorted(table.items()))


class Conflict(NamedTuple):
    """Two pairs that have different characters after one context, each with that character's place."""

    context: str
    sides: list[tuple[Reading, int]]


def find_conflict(cases: Sequence[Case], alignment: Alignment) -> Conflict | None:
    """Find the conflict between the shortest pairs, if any two conflict."""
    first: dict[str, tuple[str, Reading, int]] = {}
    for reading in read(sorted(cases, key=lambda case: len(case.pair.prompt)), alignment):
        for place, (context, character) in enumerate(reading.entries()):
            other, earlier, at = first.setdefault(context, (character, reading, place))
            if other != character and earlier is not reading:
                return Conflict(context, [(earlier, at), (reading, place)])
    return None
