"""The task that trains on a file's shorter pairs, and is tested on held-out and longer ones.

$ 6 5 3 + 4 9 → 7 0 2 $
"""

import math
from collections.abc import Iterator
from copy import copy
from functools import cached_property, partial
from pathlib import Path
from typing import Annotated, Any, Self

import numpy as np
from numpy.random import Generator
from pydantic import Field

from lengthgen.config.spec import Length
from lengthgen.data.cache import Record, shelve, sound_folder
from lengthgen.data.documents import clean_text, locate
from lengthgen.data.pair_files import Fields, Pair, read_pairs
from lengthgen.data.pair_table import PairTable, Split, write_table
from lengthgen.errors import InputError, shorten, under
from lengthgen.ids import InputBounds
from lengthgen.ids.abacus import count_runs
from lengthgen.store.files import stamp
from lengthgen.tasks.base import Size
from lengthgen.tasks.sequences import Sequences
from lengthgen.tasks.symbolic import BOUNDARY, Example, Task

_Name = Annotated[str, Field(pattern=r"[^\s_]")]
_MEASURED_TOKENS = 100_000
"""About how many tokens of the longest pairs are searched for their longest run of digits."""


class Pairs(Task):
    """Your own prompts and answers, from JSON Lines or CSV."""

    class Config(Task.Config):
        path: _Name
        """The file of pairs."""
        test_path: _Name | None = None
        """A second file that has the tests. By default they are held out of the first."""
        prompt_field: _Name = "prompt"
        """The column or key of the prompt, in any letter case."""
        answer_field: _Name = "answer"
        """That of the answer."""
        length_field: _Name | None = None
        """That of the length. By default a length counts the characters of the prompt."""
        bin_width: Length = 1
        """A test of length n takes this many lengths, from n down."""
        held_out: Annotated[float, Field(gt=0, le=0.4)] = 0.1
        """The share of the prompts at each training length that is kept for tests."""
        validation: bool = False
        """Keep the same share at every length for validation. `[tune]` and train.select turn it on."""

    location_keys = frozenset({"path", "test_path", "prompt_field", "answer_field", "length_field"})
    presentation_keys = Task.presentation_keys | {"validation"}
    reserves_validation = True
    validation_changes_tests = True
    _separator = ""

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.unit = config.length_field or "characters"
        self.repairs: list[str] = []
        """A sentence for each damaged file of the stored pairs that was made again."""

    def prepare(self, origin: Path, shelf: Path) -> dict[str, Any]:
        self.reopen(facts := self._shelve(origin, shelf), origin, shelf)
        if not len(self.split.train):
            lengths, config = self.table.rows["length"], self.config
            raise InputError(
                f"no pair has a length from {config.min_length:,} to {config.train_length:,}, so there is nothing to "
                f"train on. Lengths in {self.unit} go from {lengths.min():,} to {lengths.max():,}.",
                "train_length",
            )
        return facts

    def reopen(self, facts: dict[str, Any], origin: Path, shelf: Path) -> None:
        self.facts, self._origin, self._shelf = facts, origin, shelf
        self.symbols = facts["symbols"]

    def data_warnings(self, longest: int, coupled: bool) -> list[str]:
        warnings = list(self.facts["notices"])
        conflicts = self.facts["conflicts"]
        if conflicts["prompts"]:
            warnings.append(
                f"{conflicts['prompts']:,} of the prompts have several answers, as in lines "
                f"{' and '.join(map(str, conflicts['lines']))}, so no model can get all pairs right"
            )
        unseen = "".join(sorted(self.table.missing_from(self.split.train, set(self.symbols))))
        if unseen:
            warnings.append(f"no training pair has the characters {shorten(unseen)!r}, so a model cannot learn them")
        return warnings

    @classmethod
    def describe_change(cls, before: Record, now: Record) -> str:
        return "a file of pairs that has changed since"

    @classmethod
    def may_overlap(cls, source_options: dict[str, Any], options: dict[str, Any]) -> bool:
        if any(source_options[key] != options[key] for key in ("held_out", "validation", "min_length", "bin_width")):
            return True
        if options["bin_width"] == 1 and not options["test_path"]:
            # Each length is split by itself, so a source that stopped earlier held out the same pairs.
            return source_options["train_length"] > options["train_length"]
        return source_options["train_length"] != options["train_length"]

    def _shelve(self, origin: Path, shelf: Path) -> Record:
        config, files = self.config, {}
        fields = Fields(config.prompt_field, config.answer_field, config.length_field)
        for key in ("path", "test_path")[: 1 + bool(config.test_path)]:
            with under(key):
                files[key] = locate(getattr(config, key), origin)
        notices: list[str] = []

        def read(key: str) -> Iterator[Pair]:
            with under(key):
                if (first := next(pairs := read_pairs(files[key], fields, notices), None)) is None:
                    raise InputError(f"{files[key]} holds no pairs")
                yield first
                yield from pairs

        sources = ["pairs", [(str(file), stamp(file)) for file in files.values()], fields]
        return shelve(
            shelf, sources, lambda folder: write_table(map(read, files), folder) | {"notices": notices}, self.repairs
        )

    @cached_property
    def table(self) -> PairTable:
        """The stored pairs. They are opened on first use, so that a model loads without them."""
        read_again = partial(self._shelve, self._origin, self._shelf)
        return PairTable(sound_folder(self._shelf, self.facts, "pairs", read_again, lambda *_: "file of pairs"))

    @cached_property
    def split(self) -> Split:
        config = self.config
        trained = range(config.min_length, config.train_length + 1)
        return self.table.split(trained, config.bin_width, config.held_out, config.validation)

    @property
    def trained_length(self) -> int:
        return self.longest_trained()

    def longest_trained(self) -> int:
        """`train_length`, or the longest length below it if no pair comes that far."""
        lengths, asked = self.table.rows["length"][self.table.rows["source"] == 0], self.config.train_length
        longest = int(lengths[lengths <= asked].max())
        return asked if longest > asked - self.config.bin_width else longest

    def at_length(self, rows: np.ndarray, length: int) -> np.ndarray:
        """Those of some rows that a test of this length takes. A test within the training lengths takes no others."""
        shortest = length - self.config.bin_width + 1
        if length >= self.config.min_length:
            shortest = max(shortest, self.config.min_length)
        return rows[(rows["length"] >= shortest) & (rows["length"] <= length)]

    def require_length(self, rows: np.ndarray, length: int, kind: str = "held-out") -> np.ndarray:
        """As `at_length`, but refuse a length that has no rows."""
        if len(found := self.at_length(rows, length)):
            return found
        known = np.unique(rows["length"])
        near = ", ".join(f"{each:,}" for each in sorted(known[abs(known - length).argsort(kind="stable")[:6]]))
        trained = length == self.config.train_length
        raise InputError(
            f"no {kind} pair has a length of {length:,}{', the training length, which is always tested' * trained}. "
            + f"The nearest that have some are {near}. " * bool(near)
            + f"Add pairs, {'change task.train_length' if trained else 'test other lengths'}, or raise task.bin_width."
        )

    @cached_property
    def names(self) -> list[str]:
        """The boundary, the sign that ends a prompt, and every character. Neither sign stands for a character too."""
        signs = [sign if sign not in self.symbols else name for sign, name in ((BOUNDARY, "<s>"), ("→", "<sep>"))]
        return [*signs, *self.symbols]

    def examples_of(self, rows: np.ndarray) -> Sequences:
        return self._encode([self._written(*self.table.texts(row)) for row in rows])

    def _written(self, prompt: str, answer: str) -> Example:
        return Example([*prompt, self.names[1]], answer)

    def training_batch(self, rng: Generator, count: int) -> Sequences:
        rows = self.split.train
        low, high = 0, len(rows)
        if self.config.one_length:
            length = self._train_lengths[rng.integers(high)]
            low, high = self._train_lengths.searchsorted([length, length + 1])
        return self.examples_of(rows[rng.integers(low, high, count)])

    def up_to(self, length: int) -> Self:
        if not (count := self._train_lengths.searchsorted(length, "right")):
            raise InputError(f"no training pair is this short; the shortest has a length of {self._train_lengths[0]:,}")
        shorter = copy(self)
        shorter.split = self.split._replace(train=self.split.train[:count])
        shorter._train_lengths = self._train_lengths[:count]
        return shorter

    @cached_property
    def _train_lengths(self) -> np.ndarray:
        return self.split.train["length"].copy()

    def test_batch(self, rng: Generator, count: int, size: Size, hard: bool) -> Sequences | None:
        if hard:
            return None
        rows = self.require_length(self.split.test, size.length)
        return self.examples_of(rows[rng.permutation(len(rows))[:count]])

    def cells(self, size: Size) -> int:
        return self.footprint(size).tokens

    def least_tokens(self, size: Size) -> int:
        return int(self._rows_of(size)["tokens"].max(initial=0))

    def _rows_of(self, size: Size | None) -> np.ndarray:
        if size is None:
            return self.split.train
        return np.concatenate([self.at_length(rows, size.length) for rows in (self.split.validation, self.split.test)])

    def _measure(self, size: Size | None) -> InputBounds:
        if not len(rows := self._rows_of(size)):
            return InputBounds(0)
        tokens = int(rows["tokens"].max())
        digits = self.examples_of(rows[rows["tokens"].argsort()[-max(_MEASURED_TOKENS // tokens, 1) :]]).digits
        assert digits is not None
        return InputBounds(tokens, (), int(count_runs(digits).max()))

    def parse(self, problem: str) -> Example:
        """The prompt with an empty answer, since the right one is not known."""
        prompt = clean_text(problem).strip("\r\n")
        if unknown := set(prompt) - set(self.symbols):
            raise InputError(f"no pair has the characters {shorten(''.join(sorted(unknown)))!r}, so the model has none")
        if not prompt:
            raise InputError("the prompt is empty")
        return self._written(prompt, "")

    def frame(self, problem: str, response: list[int]) -> Sequences:
        """A typed prompt, followed by these tokens."""
        return self._encode([Example(self.parse(problem).prompt, [self.names[token] for token in response])])

    def answer_room(self, characters: int) -> int:
        """The most characters that the pairs lead one to expect after a prompt of this many."""
        longest = self.facts["longest"]
        return math.ceil(min(longest["ratio"] * characters, longest["answer"] * max(characters / longest["prompt"], 1)))
