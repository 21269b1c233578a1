"""The pairs that a rule is sought in: without copies, cut into fields, and split for search and tests."""

import hashlib
import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from lengthgen.data.pair_files import Pair
from lengthgen.errors import InputError
from lengthgen.tasks.rule.alignment import BLANK
from lengthgen.tasks.rule.spelling import Fields, Template

MOST_CHARACTERS = 10_000_000
NOISE = 0.02
"""The share of a file's lines that may break a rule."""
SHORT = 3
"""A field of at most this many characters stays short, if another is longer."""
_MOST_TESTS = 500


class Known(NamedTuple):
    """A prompt with an answer. `lines` has each line of the file that holds it, and is empty if an oracle gave it."""

    prompt: str
    answer: str
    lines: list[int]

    @property
    def copies(self) -> int:
        return max(len(self.lines), 1)


class Case(NamedTuple):
    """A pair with the fields and the length of its prompt."""

    pair: Known
    fields: Fields
    length: int


def gather(pairs: Iterable[Pair]) -> list[Known]:
    """Join the copies of each pair, and shuffle the pairs in a way that their order in the file does not change."""
    lines: dict[tuple[str, str], list[int]] = {}
    characters = 0
    for line, prompt, answer, _ in pairs:
        if (characters := characters + len(prompt) + len(answer)) > MOST_CHARACTERS:
            raise InputError(
                f"the pairs pass the limit of {MOST_CHARACTERS:,} characters in line {line:,}. Those before will do."
            )
        lines.setdefault((prompt, answer), []).append(line)
    order = sorted(lines, key=lambda pair: hashlib.blake2b(BLANK.join(pair).encode(), digest_size=8).digest())
    return [Known(*pair, lines[pair]) for pair in order]


def tolerated(pairs: Iterable[Known]) -> int:
    """How many lines may break a rule."""
    lines = sum(pair.copies for pair in pairs)
    return max(math.ceil(NOISE * lines), 3 * (lines >= 100))


@dataclass
class Evidence:
    """The pairs as one template reads them."""

    template: Template
    grows: tuple[bool, ...]
    """For each field, whether it gets longer with the prompt."""
    cases: list[Case]
    """Those that the search may see."""
    tests: dict[int, list[Case]]
    """Those that are held out, under the length of their test. The first is the longest that the search sees."""
    unused: list[Case]
    """The longest pairs that no test has room for."""
    misfits: list[Known]
    """The pairs whose prompts have another form, or whose answers an oracle has refuted."""
    strict: bool = False
    """Whether an oracle has confirmed all other pairs, so that none may break a rule."""

    @property
    def held_out(self) -> list[Case]:
        return [*(case for cases in self.tests.values() for case in cases), *self.unused]

    def case(self, pair: Known) -> Case | None:
        if BLANK in pair.prompt + pair.answer or (fields := self.template.read(pair.prompt)) is None:
            return None
        return Case(pair, fields, max(len(field) for field, grows in zip(fields, self.grows, strict=True) if grows))


def read_evidence(pairs: Sequence[Known], template: Template) -> Evidence:
    sizes = np.array([list(map(len, fields)) for pair in pairs if (fields := template.read(pair.prompt))])
    low, high = np.quantile(sizes, [NOISE, 1 - NOISE], axis=0, method="nearest")
    grows = (high > SHORT) & ((low < high) | (high == high.max()))
    evidence = Evidence(template, tuple((grows if grows.any() else high == high.max()).tolist()), [], {}, [], [])
    for pair in pairs:
        if (case := evidence.case(pair)) is not None and case.length:
            evidence.cases.append(case)
        else:
            evidence.misfits.append(pair)
    if evidence.cases:
        _hold_out(evidence)
    return evidence


def _hold_out(evidence: Evidence) -> None:
    """Keep all the longest pairs from the search, unless they are most pairs, and a tenth of the next longest."""
    cases = evidence.cases
    enough = min(_MOST_TESTS, math.ceil(len(cases) / 20))
    shortest = _least_of_longest(cases, enough)
    if len(longest := [case for case in cases if case.length >= shortest]) > 0.55 * len(cases):
        longest = []
    else:
        cases = [case for case in cases if case.length < shortest]
    least = _least_of_longest(cases, enough)
    prompts = list(dict.fromkeys(case.fields for case in cases if case.length >= least))
    tested = set(prompts[: min(math.ceil(len(prompts) / 10), _MOST_TESTS)])
    evidence.cases = [case for case in cases if case.fields not in tested]
    evidence.tests = {max(case.length for case in cases): [case for case in cases if case.fields in tested]}
    if longest:
        evidence.tests[shortest], evidence.unused = longest[:_MOST_TESTS], longest[_MOST_TESTS:]


def _least_of_longest(cases: list[Case], count: int) -> int:
    """The greatest length that at least `count` cases reach."""
    lengths, reached = Counter(case.length for case in cases), 0
    for length in sorted(lengths, reverse=True):
        if (reached := reached + lengths[length]) >= count:
            break
    return length
