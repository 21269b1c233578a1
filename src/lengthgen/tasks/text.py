"""Next-token prediction. A length counts every token that the model sees, BOS included."""

from copy import copy
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, Self

import numpy as np
from numpy.random import Generator
from pydantic import Field

from lengthgen.config.spec import Length, Spec
from lengthgen.data.cache import Record
from lengthgen.data.corpus import Corpus, tokenize_corpus
from lengthgen.data.documents import SAMPLE, file_notices
from lengthgen.data.tokenizers import BYTES, ByteTokenizer, load_tokenizer
from lengthgen.errors import InputError
from lengthgen.ids import InputBounds
from lengthgen.tasks.base import Sequences, Size
from lengthgen.tasks.from_files import FileSource


class Text(FileSource):
    """Language modelling on a file, a folder, JSON Lines or the sample corpus."""

    class Config(Spec):
        path: Annotated[str, Field(min_length=1)] = SAMPLE
        """A text file, a JSON Lines file or a folder of either; or a sample corpus: "sample" or "sample:python"."""
        train_length: Annotated[Length, Field(ge=2)] = 64
        """Tokens in a training input."""
        tokenizer: str = BYTES
        """"bytes", or a Hugging Face tokenizer's name, folder or tokenizer.json; "sample:python" suits that corpus."""
        field: str = "text"
        """The key that holds a document in JSON Lines."""
        held_out: Annotated[float, Field(gt=0, le=0.5)] = 0.1
        """The share of tokens kept for tests."""
        validation: bool = False
        """Keep the same share of the rest out of training, for validation. `[tune]` and train.select turn it on."""
        group_copies: bool = True
        """Keep documents that share half of their text on one side of the split."""
        bos: bool = True
        """Start every input with a BOS token."""
        pack: bool = False
        """In training, fill the rest of a short document's row with further ones. Each is seen as if it were alone."""

    unit = "tokens"
    location_keys = frozenset({"path", "field", "tokenizer"})
    presentation_keys = frozenset({"train_length", "validation"})
    reserves_validation = True
    _data_name = "corpus"

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.packs = config.pack

    def prepare(self, origin: Path, cache: Path) -> Record:
        self.repairs = []
        self.tokenizer = load_tokenizer(self.config.tokenizer, origin)
        record = tokenize_corpus(self.config.path, self.config.field, self.tokenizer, origin, cache, self.repairs)
        self.reopen(record, origin, cache)
        longest = self.corpus.train[:, 1].max(initial=0)
        if longest < self.span(self.config.train_length):
            raise InputError(
                f"no training document is as long as {self.config.train_length:,} tokens; the longest has {longest:,}",
                "train_length",
            )
        return record

    def _store(self, origin: Path, cache: Path, repairs: list[str]) -> Record:
        tokenizer = load_tokenizer(self.config.tokenizer, origin)
        return tokenize_corpus(self.config.path, self.config.field, tokenizer, origin, cache, repairs)

    def reading_notices(self) -> list[str]:
        return file_notices(self.record["skipped"], self.record["recoded"])

    def data_warnings(self, longest: int, coupled: bool) -> list[str]:
        length = self.config.train_length
        sizes = self.corpus.train[:, 1]
        warnings = []
        full = sizes[sizes >= self.span(length)].sum() / sizes.sum()
        if full < 0.5:
            warnings.append(f"most documents are short: only {full:.1%} of training inputs have all {length:,} tokens")
        return warnings + self.corpus.warnings(self.config.held_out, self.tokenizer.unknown)

    @classmethod
    def describe_change(cls, before: Record, now: Record) -> str:
        change = super().describe_change(before, now)
        newly_read = _skipped_files(before) - _skipped_files(now)
        if newly_read:
            change += f" ({min(newly_read)} was skipped then, and is not now)"
        return change

    @classmethod
    def _changed_input(cls, before: Record, now: Record) -> str:
        versions = {record["version"] for record in (before, now) if "version" in record}
        if len(versions) > 1:
            return f"corpus ({' and '.join(sorted(versions))} differ)"
        return "corpus" if before["tokenizer"] == now["tokenizer"] else "tokenizer"

    @classmethod
    def may_overlap(cls, source_options: dict[str, Any], options: dict[str, Any]) -> bool:
        return any(source_options[key] != options[key] for key in ("held_out", "validation", "group_copies"))

    @cached_property
    def corpus(self) -> Corpus:
        config = self.config
        return Corpus(self._intact_folder(), self.record, config.held_out, config.validation, config.group_copies)

    @cached_property
    def tokenizer(self) -> ByteTokenizer:
        """The tokenizer that the model was trained with: the corpus's copy, or without one the unchanged original."""
        name = self.config.tokenizer
        if name == BYTES or not (self._cache / self.record["digest"]).is_dir():
            original = load_tokenizer(name, self._origin)
            if original.digest == self.record["tokenizer"]:
                return original
        return load_tokenizer(name, self._origin, self._intact_folder())

    @property
    def vocabulary(self) -> int:
        return self.record["symbols"] + 1  # the last is BOS

    def span(self, length: int) -> int:
        """The document tokens behind an input of this length and its last target."""
        return length if self.config.bos else length + 1

    def footprint(self, size: Size | None) -> InputBounds:
        return InputBounds(size.length if size else self.config.train_length)

    def training_batch(self, rng: Generator, count: int) -> Sequences:
        return self.windows(*self._draw(rng, np.full(count, self.config.train_length)))

    def packed_batch(self, rng: Generator, rows: int) -> Sequences:
        room = np.full(rows, self.config.train_length)
        pieces = []
        while room.any():
            unfilled = np.flatnonzero(room)
            starts, spans = self._draw(rng, room[unfilled])
            inputs = spans - self.span(0)  # without BOS, a document of one token gives no input
            room[unfilled] -= inputs
            pieces.append(np.stack([unfilled, starts, spans])[:, inputs > 0])
        row, starts, spans = np.concatenate(pieces, 1)
        order = row.argsort(kind="stable")
        return self.windows(starts[order], spans[order])

    def up_to(self, length: int) -> Self:
        shorter = copy(self)
        shorter.config = self._config_up_to(length)
        shorter.corpus = self.corpus  # it is opened once, for all copies
        return shorter

    def pads(self) -> bool:
        return not self.packs and bool(self.corpus.train[:, 1].min() < self.span(self.config.train_length))

    def _draw(self, rng: Generator, lengths: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Draw the start and the span of a stretch for an input of each length, or of less in a short document."""
        ends = self.corpus.train_ends  # a document is drawn in proportion to its size
        chosen = self.corpus.train[np.searchsorted(ends, rng.integers(0, ends[-1], len(lengths)), "right")]
        spans = np.minimum(chosen[:, 1], lengths + self.span(0))
        return chosen[:, 0] + rng.integers(0, chosen[:, 1] - spans, endpoint=True), spans

    def windows(self, starts: np.ndarray, spans: np.ndarray) -> Sequences:
        """Stretches of the corpus, each after BOS. Every token but a row's first is a target."""
        steps = np.arange(spans.max())
        real = steps < spans[:, None]
        tokens = self.corpus.tokens[starts[:, None] + steps * real].astype(np.int64) * real
        if self.config.bos:
            tokens = np.pad(tokens, ((0, 0), (1, 0)), constant_values=self.vocabulary - 1)
            real = np.pad(real, ((0, 0), (1, 0)), constant_values=True)
        return Sequences(np.asarray(tokens), real, real & (np.arange(real.shape[1]) > 0))

    def pose(self, text: str) -> Sequences:
        row = self.tokenizer.encode(text)[0].tolist()
        if self.config.bos:
            row.insert(0, self.vocabulary - 1)
        row.append(0)  # a batch leaves out each row's last token
        tokens = np.array([row])
        return Sequences(tokens, np.ones_like(tokens, bool), np.ones_like(tokens, bool))

    def spell(self, tokens: Any) -> list[str]:
        return ["<s>" if token == self.vocabulary - 1 else self.tokenizer.spell(token) for token in tokens.tolist()]


def _skipped_files(record: Record) -> set[str]:
    """The names of the files that a record lists as skipped, without the reasons."""
    return {entry.rpartition(" (")[0] for entry in record["skipped"]}
