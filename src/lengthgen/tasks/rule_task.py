"""The task that trains one layer to follow a rule, through a stencil that shows it the rule's taps.

token   $  6  5  3  4  9  →  2  →  0  →  7  →  $
place   0  3  2  1  2  1  1  1  2  2  3  3  4  4
line    0  3  3  3  4  4  1  2  1  2  1  2  1  2

A field has a line for each way in which taps read it. The arrow is given to the model before each character, and is the
query that reads the taps. So a character depends on its context alone, and a training example is a single context.
"""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Self

import numpy as np
from numpy.random import Generator

from lengthgen.attention.stencil import ANY, Offset
from lengthgen.data.cache import Record, store_once
from lengthgen.data.documents import locate
from lengthgen.errors import InputError, under
from lengthgen.ids import InputBounds
from lengthgen.store.files import digest, file_digest
from lengthgen.store.records import dump_record, load_record
from lengthgen.tasks.base import Sequences, Size
from lengthgen.tasks.from_files import ARROW, CharacterTask
from lengthgen.tasks.rule import ANSWER, BLANK, Doubts, Fields, Rule, RuleFile, Tap, Tests
from lengthgen.tasks.structure import StencilContext
from lengthgen.tasks.symbolic import Task

_ARROW_LINE = 1
_STORED = "rule.json"


def _line_of(tap: Tap) -> Tap:
    """The tap that names this tap's line. Moving taps share a line if they read one text in one direction."""
    return Tap(tap.field, 0, tap.from_right) if tap.moves else tap


def _lines(taps: Sequence[Tap]) -> dict[Tap, int]:
    """Number the lines after the arrow's. The answer's comes first."""
    lines = dict.fromkeys([Tap(ANSWER, 0), *map(_line_of, taps)])
    return {line: number for number, line in enumerate(lines, _ARROW_LINE + 1)}


def stencil_of(taps: Sequence[Tap]) -> list[Offset]:
    """The offset in place and line from an arrow to each tap."""
    lines = _lines(taps)
    return [[tap.offset if tap.moves else ANY, lines[_line_of(tap)] - _ARROW_LINE] for tap in taps]


class RuleTask(CharacterTask):
    """A rule that `lengthgen discover` has found in your pairs."""

    class Config(Task.Config):
        path: str
        """The rule.json that `discover` wrote."""

    unit = "characters"
    location_keys = frozenset({"path"})
    needs_certificate = True
    _data_name = "rule"

    def prepare(self, origin: Path, cache: Path) -> Record:
        record = super().prepare(origin, cache)
        if self.config.train_length != min(self.tests):
            raise InputError(f"the rule was found on pairs up to a length of {min(self.tests):,}", "train_length")
        return record

    def reopen(self, record: Record, origin: Path, cache: Path) -> None:
        super().reopen(record, origin, cache)
        self.rule = load_record(Rule, record["rule"], origin / self.config.path)
        self.doubts = load_record(Doubts, record.get("doubts", {}), origin / self.config.path)

    def _store(self, origin: Path, cache: Path, repairs: list[str]) -> Record:
        def write(folder: Path) -> Record:
            stored = RuleFile.read(file)
            stored.write(folder / _STORED)
            symbols = set(stored.rule.shown).union(*stored.rule.alphabets)
            for pairs in stored.tests.values():
                symbols.update(*map("".join, pairs))
            return {
                # Of the contents, so that a later format keeps the name. The keys of `tests` sort as numbers.
                "digest": digest([dump_record(stored.rule), stored.tests]),
                "symbols": "".join(sorted(symbols - {BLANK})),
                "rule": dump_record(stored.rule),
                "notes": stored.notes,
                "doubts": dump_record(stored.doubts),
            }

        with under("path"):
            file = locate(self.config.path, origin)
            return store_once(cache, ["rule", file_digest(file)], write, repairs)

    @cached_property
    def tests(self) -> Tests:
        return RuleFile.read(self._intact_folder() / _STORED).tests

    def tests_at(self, length: int) -> list[tuple[str, str]]:
        if length not in self.tests:
            known = ", ".join(f"{each:,}" for each in self.tests)
            raise InputError(f"no pair of length {length:,} was kept for tests. The rule has tests at {known}.")
        return self.tests[length]

    def _tokens(self, text: str) -> np.ndarray:
        """The token of each character. A blank becomes token 0."""
        known, points = (np.frombuffer(each.encode("utf-32-le"), "<u4") for each in (str(self.symbols), text))
        return np.where(points == ord(BLANK), 0, known.searchsorted(points) + ARROW + 1)

    # Training: one context to an example.

    @cached_property
    def entries(self) -> np.ndarray:
        """The tokens of each context of the rule, and the token that follows it."""
        return self._tokens(self.rule.shown + self.rule.inferred).reshape(-1, len(self.rule.alignment.taps) + 1)

    def fragments(self, entries: np.ndarray) -> Sequences:
        """Write each context as BOS, its taps, an arrow and the next token. A tap that reads nothing is out of view."""
        offsets = np.array([[0 if step == ANY else step for step in each] for each in self.offsets])
        arrow = np.array([1 - offsets[:, 0].min(initial=0), _ARROW_LINE])  # so that no tap's place is below 1
        tokens = np.zeros((len(entries), entries.shape[1] + 2), np.int64)
        tokens[:, 1:-2] = entries[:, :-1]
        tokens[:, -2] = ARROW
        tokens[:, -1] = entries[:, -1]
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
        """Write BOS, each line of the fields, and then an arrow before each written character and before EOS."""
        tokens = [np.zeros(1, np.int64)]
        places = [np.zeros((1, 2), np.int64)]
        (_, answer_line), *field_lines = _lines(self.rule.alignment.taps).items()
        for tap, line in field_lines:
            text = tap.text(fields, "") if tap.moves else tap.line(fields, "", 1).strip(BLANK)
            order = slice(None, None, -1 if tap.from_right else 1)
            tokens.append(self._tokens(text)[order])
            places.append(np.stack([np.arange(len(text)) + 1, np.full(len(text), line)], 1)[order])
        start = sum(map(len, tokens))
        count = len(written) + 1
        tokens.append(np.stack([np.full(count, ARROW), self._tokens(written + BLANK)], 1).ravel())
        places.append(np.stack([np.arange(count).repeat(2) + 1, np.tile([_ARROW_LINE, answer_line], count)], 1))
        target = np.zeros((1, start + 2 * count), bool)
        target[0, start + 1 :: 2] = True
        return Sequences(np.concatenate(tokens)[None], np.ones_like(target), target, np.concatenate(places)[None])

    def examples_of(self, pairs: Sequence[tuple[str, str]]) -> Sequences:
        rule = self.rule
        rows = []
        for prompt, answer in pairs:
            fields = rule.template.read(prompt)
            assert fields is not None
            rows.append(self.example_of(fields, rule.alignment.form.write(answer, rule.length(fields))))
        return Sequences.stack(rows)

    def test_batch(self, rng: Generator, count: int, size: Size, hard: bool) -> Sequences | None:
        pairs = self.tests_at(size.length)
        return None if hard else self.examples_of([pairs[at] for at in rng.permutation(len(pairs))[:count]])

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
        following = self.spell(self.entries[:, -1])
        arrow = self.names[ARROW]
        return [StencilContext(arrow, tuple(read), expected) for read, expected in zip(seen, following, strict=True)]
