"""The task that trains one layer to follow a rule, through a stencil that shows it the rule's taps.

token   $  6  5  3  4  9  →  2  →  0  →  7  →  $
place   0  3  2  1  2  1  1  1  2  2  3  3  4  4
line    0  3  3  3  4  4  1  2  1  2  1  2  1  2

A field has a line for each way in which taps read it. The arrow is given to the model before each character, and is the
query that reads the taps. So a character depends on its context alone, and a training example is a single context.
"""

from collections.abc import Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.random import Generator

from lengthgen.attention.stencil import ANY, Offset
from lengthgen.data.cache import Record, shelve, sound_folder
from lengthgen.data.documents import locate
from lengthgen.errors import InputError, under
from lengthgen.ids import InputBounds
from lengthgen.store.files import digest, file_digest
from lengthgen.store.records import dump_record, load_record
from lengthgen.tasks.base import Size
from lengthgen.tasks.rule.alignment import ANSWER, BLANK, Tap
from lengthgen.tasks.rule.rule import Rule, RuleFile, Tests
from lengthgen.tasks.rule.spelling import Fields
from lengthgen.tasks.sequences import Sequences
from lengthgen.tasks.stencil_rule import StencilContext
from lengthgen.tasks.symbolic import BOUNDARY, Task

_ARROW = 1
"""Its token, and its line."""
_STORED = "rule.json"


def _line_of(tap: Tap) -> Tap:
    return Tap(tap.field, 0, tap.from_right) if tap.moves else tap


def _lines(taps: Sequence[Tap]) -> dict[Tap, int]:
    """Number the lines, each of which is known by a tap on it."""
    return {line: n for n, line in enumerate(dict.fromkeys([Tap(ANSWER, 0), *map(_line_of, taps)]), _ARROW + 1)}


def stencil_of(taps: Sequence[Tap]) -> list[Offset]:
    """The offset in place and line from an arrow to each tap."""
    lines = _lines(taps)
    return [[tap.offset if tap.moves else ANY, lines[_line_of(tap)] - _ARROW] for tap in taps]


class RuleTask(Task):
    """A rule that `lengthgen discover` has found in your pairs."""

    class Config(Task.Config):
        path: str
        """The rule.json that `discover` wrote."""

    unit = "characters"
    location_keys = frozenset({"path"})
    needs_certificate = True
    _separator = ""

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.repairs: list[str] = []
        """A sentence for each damaged file of the stored rule that was made again."""

    def prepare(self, origin: Path, shelf: Path) -> dict[str, Any]:
        self.reopen(facts := self._shelve(origin, shelf), origin, shelf)
        if self.config.train_length != min(self.tests):
            raise InputError(f"the rule was found on pairs up to a length of {min(self.tests):,}", "train_length")
        return facts

    def reopen(self, facts: dict[str, Any], origin: Path, shelf: Path) -> None:
        self.facts, self._origin, self._shelf = facts, origin, shelf
        self.symbols, self.rule = facts["symbols"], load_record(Rule, facts["rule"], origin / self.config.path)

    @classmethod
    def describe_change(cls, before: Record, now: Record) -> str:
        return "a rule that has changed since"

    def _shelve(self, origin: Path, shelf: Path) -> Record:
        def write(folder: Path) -> Record:
            (stored := RuleFile.read(file)).write(folder / _STORED)
            rule, texts = stored.rule, [text for pairs in stored.tests.values() for pair in pairs for text in pair]
            symbols = set("".join([rule.shown, *rule.alphabets, *texts])) - {BLANK}
            return {
                "digest": digest([dump_record(rule), dump_record(stored.tests)]),
                "symbols": "".join(sorted(symbols)),
                "rule": dump_record(rule),
                "notes": stored.notes,
            }

        with under("path"):
            file = locate(self.config.path, origin)
            return shelve(shelf, ["rule", file_digest(file)], write, self.repairs)

    @cached_property
    def tests(self) -> Tests:
        """The pairs to test on. They are opened on first use, so that a model loads without them."""
        read_again = partial(self._shelve, self._origin, self._shelf)
        return RuleFile.read(
            sound_folder(self._shelf, self.facts, "rule", read_again, lambda *_: "rule") / _STORED
        ).tests

    def tests_at(self, length: int) -> list[tuple[str, str]]:
        if length not in self.tests:
            known = ", ".join(f"{each:,}" for each in self.tests)
            raise InputError(f"no pair of length {length:,} was kept for tests. The rule has tests at {known}.")
        return self.tests[length]

    @cached_property
    def names(self) -> list[str]:
        """The boundary, the arrow, and every character. Neither sign stands for a character too."""
        signs = [sign if sign not in self.symbols else name for sign, name in ((BOUNDARY, "<s>"), ("→", "<sep>"))]
        return [*signs, *self.symbols]

    def _tokens(self, text: str) -> np.ndarray:
        """A blank becomes token 0."""
        known, points = (np.frombuffer(each.encode("utf-32-le"), "<u4") for each in (str(self.symbols), text))
        return np.where(points == ord(BLANK), 0, known.searchsorted(points) + _ARROW + 1)

    # Training: one context to an example.

    @cached_property
    def entries(self) -> np.ndarray:
        """The tokens of each context of the rule, and the one that follows it."""
        return self._tokens(self.rule.shown + self.rule.inferred).reshape(-1, len(self.rule.alignment.taps) + 1)

    def fragments(self, entries: np.ndarray) -> Sequences:
        """Write each context as BOS, its taps, an arrow and the next token. A tap that reads nothing is out of view."""
        offsets = np.array([[0 if step == ANY else step for step in each] for each in self.offsets])
        arrow = np.array([1 - offsets[:, 0].min(initial=0), _ARROW])
        tokens = np.zeros((len(entries), entries.shape[1] + 2), np.int64)
        tokens[:, 1:-2], tokens[:, -2], tokens[:, -1] = entries[:, :-1], _ARROW, entries[:, -1]
        places = np.array([[0, 0], *(arrow + offsets), arrow, [0, 0]]) * (tokens > 0)[..., None]
        target = np.zeros(tokens.shape, bool)
        target[:, -1] = True
        return Sequences(tokens, np.ones_like(target), target, places)

    def training_batch(self, rng: Generator, count: int) -> Sequences:
        return self.fragments(self.entries[rng.integers(len(self.entries), size=count)])

    def up_to(self, length: int) -> Self:
        raise InputError("a rule is learned from its contexts, which have no length")

    def pads(self) -> bool:
        return False

    # Tests: whole prompts.

    def example_of(self, fields: Fields, written: str) -> Sequences:
        tokens, places = [np.zeros(1, np.int64)], [np.zeros((1, 2), np.int64)]
        (_, of_answer), *of_fields = _lines(self.rule.alignment.taps).items()
        for tap, line in of_fields:
            text = tap.text(fields, "") if tap.moves else tap.line(fields, "", 1).strip(BLANK)
            order = slice(None, None, -1 if tap.from_right else 1)
            tokens.append(self._tokens(text)[order])
            places.append(np.stack([np.arange(len(text)) + 1, np.full(len(text), line)], 1)[order])
        start, count = sum(map(len, tokens)), len(written) + 1
        tokens.append(np.stack([np.full(count, _ARROW), self._tokens(written + BLANK)], 1).ravel())
        places.append(np.stack([np.arange(count).repeat(2) + 1, np.tile([_ARROW, of_answer], count)], 1))
        target = np.zeros((1, start + 2 * count), bool)
        target[0, start + 1 :: 2] = True
        return Sequences(np.concatenate(tokens)[None], np.ones_like(target), target, np.concatenate(places)[None])

    def examples_of(self, pairs: Sequence[tuple[str, str]]) -> Sequences:
        rule, rows = self.rule, []
        for prompt, answer in pairs:
            fields = rule.template.read(prompt)
            assert fields is not None
            rows.append(self.example_of(fields, rule.alignment.form.write(answer, rule.length(fields))))
        return Sequences.stack(rows)

    def test_batch(self, rng: Generator, count: int, size: Size, hard: bool) -> Sequences | None:
        pairs = self.tests_at(size.length)
        return None if hard else self.examples_of([pairs[at] for at in rng.permutation(len(pairs))[:count]])

    def cells(self, size: Size) -> int:
        return self.footprint(size).tokens

    def least_tokens(self, size: Size) -> int:
        return len(self.offsets) + 2

    def _measure(self, size: Size | None) -> InputBounds:
        seen = self.fragments(self.entries) if size is None else self.examples_of(self.tests_at(size.length))
        assert seen.places is not None
        return InputBounds(seen.tokens.shape[1] - 1, tuple(seen.places.max((0, 1)).tolist()))

    def pose(self, problem: str) -> Sequences:
        """A typed prompt, with the rule's response as far as the rule knows it."""
        fields = self.rule.fields_of(problem)
        return self.example_of(fields, self.rule.write(fields).text)

    def frame(self, fields: Fields) -> Sequences:
        """A prompt, with room for the longest response. The IDs say nothing of how long it really is."""
        return self.example_of(fields, self.symbols[0] * (self.rule.length(fields) + self.rule.overhang))

    def answer(self, response: str) -> str:
        return self.rule.alignment.form.read(response)

    # The certificate.

    @cached_property
    def offsets(self) -> list[Offset]:
        return stencil_of(self.rule.alignment.taps)

    def contexts(self) -> list[StencilContext]:
        seen = np.array(["", *self.names[1:]])[self.entries[:, :-1]].tolist()
        expected = self.spell(self.entries[:, -1])
        return [StencilContext(self.names[_ARROW], tuple(a), b) for a, b in zip(seen, expected, strict=True)]
