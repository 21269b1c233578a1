"""The task that trains on a file's shorter pairs, and is tested on held-out and longer ones.

$ 6 5 3 + 4 9 → 7 0 2 $
"""

import math
from collections.abc import Iterator
from copy import copy
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, Self

import numpy as np
from numpy.random import Generator
from pydantic import Field

from lengthgen.config.spec import Length
from lengthgen.data.cache import Record, store_once
from lengthgen.data.documents import clean_text, locate
from lengthgen.data.pair_files import Fields, Pair, files_of, read_pairs
from lengthgen.data.pair_table import PairTable, Split, has_prompt, write_table
from lengthgen.errors import InputError, shorten, under
from lengthgen.ids import InputBounds
from lengthgen.ids.abacus import count_runs
from lengthgen.store.files import stamp
from lengthgen.tasks.base import Sequences, Size
from lengthgen.tasks.from_files import ARROW, CharacterTask
from lengthgen.tasks.symbolic import Example, Task

_Name = Annotated[str, Field(pattern=r"[^\s_]")]
_MEASURED_TOKENS = 100_000
"""About how many tokens of the longest pairs are searched for their longest run of digits."""


class Pairs(CharacterTask):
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
        strict_tests: bool = True
        """Train on no prompt that is tested, and keep the training lengths out of the bin of a longer test."""

    location_keys = frozenset({"path", "test_path", "prompt_field", "answer_field", "length_field"})
    presentation_keys = Task.presentation_keys | {"validation"}
    reserves_validation = True
    validation_changes_tests = True
    _data_name = "file of pairs"

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.unit = config.length_field or "characters"

    def prepare(self, origin: Path, cache: Path) -> Record:
        record = super().prepare(origin, cache)
        if not len(self.split.train) and self._count_left_out():
            raise InputError(
                "every prompt of the training lengths is among the tests too, so there is nothing to train on",
                "test_path" if self.config.test_path else "length_field",
            )
        if not len(self.split.train):
            lengths = self.table.rows["length"]
            raise InputError(
                f"no pair has a length from {self.config.min_length:,} to {self.config.train_length:,}, so there is "
                f"nothing to train on. Lengths in {self.unit} go from {lengths.min():,} to {lengths.max():,}.",
                "train_length",
            )
        return record

    def reading_notices(self) -> list[str]:
        count = self._count_left_out()
        if not count:
            return []
        pairs = "1 pair is" if count == 1 else f"{count:,} pairs are"
        return [f"{pairs} left out of training for having a prompt that is tested"]

    def _count_left_out(self) -> int:
        return len(self._split_by_length.train) - len(self.split.train)

    def data_warnings(self, longest: int, coupled: bool) -> list[str]:
        warnings = list(self.record["notices"])
        conflicts = self.record["conflicts"]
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
    def may_overlap(cls, source_options: dict[str, Any], options: dict[str, Any]) -> bool:
        keys = ("held_out", "validation", "min_length", "bin_width", "strict_tests")
        if any(source_options[key] != options[key] for key in keys):
            return True
        if options["bin_width"] == 1 and not options["test_path"]:
            # Each length is split by itself, so a source that stopped earlier held out the same pairs.
            return source_options["train_length"] > options["train_length"]
        return source_options["train_length"] != options["train_length"]

    def _store(self, origin: Path, cache: Path, repairs: list[str]) -> Record:
        fields = Fields(self.config.prompt_field, self.config.answer_field, self.config.length_field)
        with under("path"):
            files = {"path": locate(self.config.path, origin)}
        if self.config.test_path:
            with under("test_path"):
                files["test_path"] = locate(self.config.test_path, origin)
        notices: list[str] = []

        def read(key: str) -> Iterator[Pair]:
            with under(key):
                pairs = read_pairs(files[key], fields, notices)
                first = next(pairs, None)
                if first is None:
                    raise InputError(f"{files[key]} holds no pairs")
                yield first
                yield from pairs

        def write(folder: Path) -> Record:
            return write_table(map(read, files), folder) | {"notices": notices}

        stamps = []
        for key, path in files.items():
            with under(key):
                stamps += [(str(file), stamp(file)) for file in files_of(path)]
        sources = ["pairs", stamps, fields]
        return store_once(cache, sources, write, repairs)

    @cached_property
    def table(self) -> PairTable:
        return PairTable(self._intact_folder())

    @cached_property
    def split(self) -> Split:
        split = self._split_by_length
        if not self.config.strict_tests:
            return split
        # A prompt can be on both sides if it is in both files, or if `length_field` gives it two lengths.
        scored = np.concatenate([split.validation["prompt"], split.test["prompt"]])
        return split._replace(train=split.train[np.isin(split.train["prompt"], scored, invert=True)])

    @cached_property
    def _split_by_length(self) -> Split:
        config = self.config
        trained = range(config.min_length, config.train_length + 1)
        return self.table.split(trained, config.bin_width, config.held_out, config.validation)

    def longest_trained(self) -> int:
        """`train_length`, or the longest length below it if no pair comes that far."""
        asked = self.config.train_length
        lengths = self.table.rows["length"][self.table.rows["source"] == 0]
        longest = int(lengths[lengths <= asked].max())
        return asked if longest > asked - self.config.bin_width else longest

    def at_length(self, rows: np.ndarray, length: int) -> np.ndarray:
        """The rows that a test of this length takes. A test within the training lengths takes no others."""
        shortest = length - self.config.bin_width + 1
        if length >= self.config.min_length:
            shortest = max(shortest, self.config.min_length)
        if length > self.config.train_length and self.config.strict_tests:
            shortest = max(shortest, self.config.train_length + 1)
        return rows[(rows["length"] >= shortest) & (rows["length"] <= length)]

    def require_length(self, rows: np.ndarray, length: int, kind: str = "held-out") -> np.ndarray:
        """As `at_length`, but refuse a length that has no rows."""
        found = self.at_length(rows, length)
        if len(found):
            return found
        message = f"no {kind} pair has a length of {length:,}"
        remedy = "test other lengths"
        if length == self.config.train_length:
            message += ", the training length, which is always tested"
            remedy = "change task.train_length"
        if len(rows):
            known = np.unique(rows["length"])
            nearest = sorted(known[abs(known - length).argsort(kind="stable")[:6]])
            message += ". The nearest that have some are " + ", ".join(f"{each:,}" for each in nearest)
        raise InputError(f"{message}. Add pairs, {remedy}, or raise task.bin_width.")

    def examples_of(self, rows: np.ndarray) -> Sequences:
        return self._encode([self._example(*self.table.texts(row)) for row in rows])

    def _example(self, prompt: str, answer: str) -> Example:
        return Example([*prompt, self.names[ARROW]], answer)

    def training_batch(self, rng: Generator, count: int) -> Sequences:
        rows = self.split.train
        low, high = 0, len(rows)
        if self.config.one_length:
            length = self._train_lengths[rng.integers(high)]
            low, high = self._train_lengths.searchsorted([length, length + 1])
        return self.examples_of(rows[rng.integers(low, high, count)])

    def up_to(self, length: int) -> Self:
        count = self._train_lengths.searchsorted(length, "right")
        if not count:
            raise InputError(f"no training pair is this short; the shortest has a length of {self._train_lengths[0]:,}")
        shorter = copy(self)
        shorter.split = self.split._replace(train=self.split.train[:count])
        shorter._train_lengths = self._train_lengths[:count]
        return shorter

    @cached_property
    def _train_lengths(self) -> np.ndarray:
        return self.split.train["length"].copy()  # a contiguous array is searched without a copy at each step

    def test_batch(self, rng: Generator, count: int, size: Size, hard: bool) -> Sequences | None:
        if hard:
            return None
        rows = self.require_length(self.split.test, size.length)
        return self.examples_of(rows[rng.permutation(len(rows))[:count]])

    def _longest_among(self, examples: Sequences, size: Size) -> int:
        if self.config.bin_width == 1:
            return size.length
        prompts = ["".join(self.spell(tokens[1 : (tokens == ARROW).argmax()])) for tokens in examples.tokens]
        rows = self._rows_of(size)
        return int(rows["length"][has_prompt(rows, prompts)].max())

    def least_tokens(self, size: Size) -> int:
        return int(self._rows_of(size)["tokens"].max(initial=0))

    def _rows_of(self, size: Size | None) -> np.ndarray:
        if size is None:
            return self.split.train
        return np.concatenate([self.at_length(rows, size.length) for rows in (self.split.validation, self.split.test)])

    def _measure(self, size: Size | None) -> InputBounds:
        rows = self._rows_of(size)
        if not len(rows):
            return InputBounds(0)
        tokens = int(rows["tokens"].max())
        count = max(_MEASURED_TOKENS // tokens, 1)
        digits = self.examples_of(rows[rows["tokens"].argsort()[-count:]]).digits
        assert digits is not None
        return InputBounds(tokens, (), int(count_runs(digits).max()))

    def parse(self, problem: str) -> Example:
        """The prompt with an empty answer, since the right one is not known."""
        prompt = clean_text(problem).strip("\r\n")
        unknown = set(prompt) - set(self.symbols)
        if unknown:
            raise InputError(f"no pair has the characters {shorten(''.join(sorted(unknown)))!r}, so the model has none")
        if not prompt:
            raise InputError("the prompt is empty")
        return self._example(prompt, "")

    def frame(self, problem: str, response: list[int]) -> Sequences:
        """A typed prompt, followed by these tokens."""
        return self._encode([Example(self.parse(problem).prompt, [self.names[token] for token in response])])

    def answer_room(self, characters: int) -> int:
        """The most characters to expect in the answer to a prompt of this many, going by the pairs."""
        longest = self.record["longest"]
        by_ratio = longest["ratio"] * characters
        by_longest_answer = longest["answer"] * max(characters / longest["prompt"], 1)
        return math.ceil(min(by_ratio, by_longest_answer))
