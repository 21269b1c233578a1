"""The pairs that a rule is sought in: without copies, cut into fields, and split for search and tests."""

import hashlib
import heapq
import math
from collections.abc import Iterable, Sequence
from itertools import chain, compress
from typing import NamedTuple

import numpy as np

from lengthgen.data.pair_files import Pair
from lengthgen.errors import InputError
from lengthgen.tasks.rule import BLANK, AnswerForm, Fields, Template

MOST_CHARACTERS = 10_000_000
NOISE = 0.02
"""The share of a file's lines that may break a rule."""
SHORT = 3
"""A field of at most this many characters stays short, if another is longer."""
_MOST_TESTS = 500
_MANY_COPIES = 5


class Known(NamedTuple):
    """A prompt with an answer. `lines` has each line of the file that holds it, and is empty if an oracle gave it."""

    prompt: str
    answer: str
    lines: tuple[int, ...]

    @property
    def copies(self) -> int:
        return max(len(self.lines), 1)

    @property
    def is_repeated(self) -> bool:
        """Whether so many lines hold the pair that it needs no other pair to agree with it."""
        return self.copies >= _MANY_COPIES


class Case(NamedTuple):
    """A pair with the fields and the length of its prompt."""

    pair: Known
    fields: Fields
    length: int

    def written(self, form: AnswerForm) -> str:
        """The answer as a model writes it in this form."""
        return form.write(self.pair.answer, self.length)

    def is_writable(self, form: AnswerForm) -> bool:
        """Whether the answer would be read back as it was. Padding with 0, for example, cannot hold 0.5."""
        return form.read(self.written(form)) == self.pair.answer


def gather(pairs: Iterable[Pair]) -> list[Known]:
    """Join the copies of each pair, and shuffle the pairs in a way that their order in the file does not change."""
    lines: dict[tuple[str, str], list[int]] = {}
    characters = 0
    for line, prompt, answer, _ in pairs:
        characters += len(prompt) + len(answer)
        if characters > MOST_CHARACTERS:
            raise InputError(
                f"the pairs pass the limit of {MOST_CHARACTERS:,} characters in line {line:,}. Those before will do."
            )
        lines.setdefault((prompt, answer), []).append(line)
    order = sorted(lines, key=lambda pair: hashlib.blake2b(BLANK.join(pair).encode(), digest_size=8).digest())
    return [Known(*pair, tuple(lines[pair])) for pair in order]


def count_lines(pairs: Iterable[Known]) -> int:
    return sum(pair.copies for pair in pairs)


def tolerated(pairs: Iterable[Known]) -> int:
    """How many lines may break a rule."""
    lines = count_lines(pairs)
    return max(math.ceil(NOISE * lines), 3 if lines >= 100 else 0)


class Evidence:
    """The pairs as one template reads them."""

    def __init__(self, pairs: Sequence[Known], template: Template) -> None:
        self.template = template
        self.grows = _growing_fields(pairs, template)
        """For each field, whether it gets longer with the prompt."""
        self.cases: list[Case] = []
        """The cases that the search may see."""
        self.tests: dict[int, list[Case]] = {}
        """The held-out cases, by the length of their test. The first length is the longest that the search sees."""
        self.unused: list[Case] = []
        """The longest pairs that no test has room for."""
        self.misfits: list[Known] = []
        """The pairs whose prompts have another form, or whose answers an oracle has refuted."""
        self.strict = False
        """Whether an oracle has confirmed all other pairs, so that none may break a rule."""
        for pair in pairs:
            case = self.case(pair)
            if case is not None and case.length:
                self.cases.append(case)
            else:
                self.misfits.append(pair)
        if self.cases:
            self._hold_out()

    @property
    def held_out(self) -> list[Case]:
        return [*chain.from_iterable(self.tests.values()), *self.unused]

    @property
    def all_cases(self) -> list[Case]:
        return self.cases + self.held_out

    def case(self, pair: Known) -> Case | None:
        """Cut a pair's prompt into its fields. None if the prompt has another form."""
        fields = self.template.read(pair.prompt)
        if fields is None or BLANK in pair.prompt + pair.answer:
            return None
        return Case(pair, fields, max(map(len, compress(fields, self.grows))))

    def _hold_out(self) -> None:
        """Hold out all the longest pairs, unless they are most pairs, and a tenth of the next longest."""
        cases = self.cases
        enough = min(_MOST_TESTS, math.ceil(len(cases) / 20))
        long_from = _length_reached_by(enough, cases)
        longest = [case for case in cases if case.length >= long_from]
        if len(longest) > 0.55 * len(cases):
            longest = []
        else:
            cases = [case for case in cases if case.length < long_from]
        # Prompts are held out, and not pairs, so that the search sees no second answer to a tested prompt.
        next_from = _length_reached_by(enough, cases)
        prompts = list(dict.fromkeys(case.fields for case in cases if case.length >= next_from))
        tested = set(prompts[: min(math.ceil(len(prompts) / 10), _MOST_TESTS)])
        self.cases = [case for case in cases if case.fields not in tested]
        self.tests = {max(case.length for case in cases): [case for case in cases if case.fields in tested]}
        if longest:
            self.tests[long_from] = longest[:_MOST_TESTS]
            self.unused = longest[_MOST_TESTS:]


def _growing_fields(pairs: Sequence[Known], template: Template) -> tuple[bool, ...]:
    """A field grows if it is not short, and varies in size or is as long as any. Failing that, the longest grow."""
    readable = filter(None, (template.read(pair.prompt) for pair in pairs))
    sizes = [list(map(len, fields)) for fields in readable]
    low, high = np.quantile(sizes, [NOISE, 1 - NOISE], axis=0, method="nearest")
    longest = high == high.max()
    grows = (high > SHORT) & ((low < high) | longest)
    return tuple((grows if grows.any() else longest).tolist())


def _length_reached_by(count: int, cases: list[Case]) -> int:
    """The greatest length that at least `count` cases reach, or that all do if they are fewer."""
    return heapq.nlargest(count, (case.length for case in cases))[-1]
