"""Next-token prediction. A length counts every token that the model sees, BOS included."""

from copy import copy
from pathlib import Path
from typing import Annotated, Any, Self

import numpy as np
from numpy.random import Generator
from pydantic import Field

from lengthgen.config.spec import Length, Spec
from lengthgen.data.cache import Record, sound_folder
from lengthgen.data.corpus import Corpus
from lengthgen.data.documents import file_notices
from lengthgen.data.samples import SAMPLE
from lengthgen.data.token_files import damaged_file, tokenize_corpus
from lengthgen.data.tokenizers import BYTES, ByteTokenizer, load_tokenizer
from lengthgen.errors import InputError
from lengthgen.ids import InputBounds
from lengthgen.tasks.base import DataSource, Size
from lengthgen.tasks.sequences import Sequences


class Text(DataSource):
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
        bos: bool = True
        """Start every input with a BOS token."""
        pack: bool = False
        """In training, fill the rest of a short document's row with further ones. Each is seen as if it were alone."""

    unit = "tokens"
    location_keys = frozenset({"path", "field", "tokenizer"})
    presentation_keys = frozenset({"train_length", "validation"})
    reserves_validation = True

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.packs = config.pack

    def prepare(self, origin: Path, shelf: Path) -> dict[str, Any]:
        self.repairs: list[str] = []
        """A sentence for each damaged file of the tokenized corpus that was made again."""
        tokenizer = load_tokenizer(self.config.tokenizer, origin)
        facts = tokenize_corpus(self.config.path, self.config.field, tokenizer, origin, shelf, self.repairs)
        self.reopen(facts, origin, shelf)
        self._tokenizer: ByteTokenizer | None = tokenizer
        longest = self.corpus.train[:, 1].max(initial=0)
        if longest < self.span(self.config.train_length):
            raise InputError(
                f"no training document is as long as {self.config.train_length:,} tokens; the longest has {longest:,}",
                "train_length",
            )
        return facts

    def reopen(self, facts: dict[str, Any], origin: Path, shelf: Path) -> None:
        self._record, self._origin, self._corpora = facts, origin, shelf
        self._corpus: Corpus | None = None
        self._tokenizer = None

    def reading_notices(self) -> list[str]:
        return file_notices(self._record.get("skipped", []), self._record.get("recoded", []))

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
        change = f"a {changed_input(before, now)} that has changed since"
        newly_read = _skipped_files(before) - _skipped_files(now)
        if newly_read:
            change += f" ({min(newly_read)} was skipped then, and is not now)"
        return change

    @classmethod
    def may_overlap(cls, source_options: dict[str, Any], options: dict[str, Any]) -> bool:
        return any(source_options.get(key, False) != options.get(key, False) for key in ("held_out", "validation"))

    @property
    def corpus(self) -> Corpus:
        """The tokenized corpus. It is opened on first use, so that a model loads without it."""
        if self._corpus is None:
            self._corpus = Corpus(self._sound_folder(), self._record, self.config.held_out, self.config.validation)
            self._train_ends = self._corpus.train[:, 1].cumsum()
        return self._corpus

    @property
    def tokenizer(self) -> ByteTokenizer:
        """The tokenizer that the model was trained with: the corpus's copy, or without one the unchanged original."""
        if self._tokenizer is None:
            name, found = self.config.tokenizer, None
            if name == BYTES or not (self._corpora / self._record["digest"]).is_dir():
                found = load_tokenizer(name, self._origin)
            if found is None or found.digest != self._record.get("tokenizer", found.digest):
                found = load_tokenizer(name, self._origin, self._sound_folder())
            self._tokenizer = found
        return self._tokenizer

    @property
    def vocabulary(self) -> int:
        return self._record["symbols"] + 1  # the last is BOS

    def span(self, length: int) -> int:
        """The document tokens behind an input of this length and its last target."""
        return length + (not self.config.bos)

    def footprint(self, size: Size | None) -> InputBounds:
        return InputBounds(size.length if size else self.config.train_length)

    def training_batch(self, rng: Generator, count: int) -> Sequences:
        return self.windows(*self._draw(rng, np.full(count, self.config.train_length)))

    def packed_batch(self, rng: Generator, rows: int) -> Sequences:
        room, pieces = np.full(rows, self.config.train_length), []
        while len(unfilled := np.flatnonzero(room)):
            starts, spans = self._draw(rng, room[unfilled])
            inputs = spans - self.span(0)
            room[unfilled] -= inputs
            pieces.append(np.stack([unfilled, starts, spans])[:, inputs > 0])
        row, starts, spans = np.concatenate(pieces, 1)
        order = row.argsort(kind="stable")
        return self.windows(starts[order], spans[order])

    def up_to(self, length: int) -> Self:
        assert self.corpus is not None  # it is opened once, for all copies
        shorter = copy(self)
        shorter.config = self._config_up_to(length)
        return shorter

    def pads(self) -> bool:
        return not self.packs and bool(self.corpus.train[:, 1].min() < self.span(self.config.train_length))

    def _draw(self, rng: Generator, lengths: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Draw the start and the span of a stretch for an input of each length, or of less in a short document."""
        parts = self.corpus.train
        chosen = parts[np.searchsorted(self._train_ends, rng.integers(0, self._train_ends[-1], len(lengths)), "right")]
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

    def encode_input(self, text: str) -> Sequences:
        row = self.tokenizer.encode(text)[0].tolist()
        if self.config.bos:
            row.insert(0, self.vocabulary - 1)
        row.append(0)  # a batch leaves out each row's last token
        tokens = np.array([row])
        return Sequences(tokens, np.ones_like(tokens, bool), np.ones_like(tokens, bool))

    def spell(self, tokens: Any) -> list[str]:
        return ["<s>" if token == self.vocabulary - 1 else self.tokenizer.spell(token) for token in tokens.tolist()]

    def _sound_folder(self) -> Path:
        """The folder of the tokenized corpus. If it is missing or damaged, the corpus is tokenized again."""
        return sound_folder(self._corpora, self._record, "corpus", self._tokenize_again, changed_input, damaged_file)

    def _tokenize_again(self) -> dict[str, Any]:
        tokenizer = load_tokenizer(self.config.tokenizer, self._origin)
        return tokenize_corpus(self.config.path, self.config.field, tokenizer, self._origin, self._corpora, [])


def _skipped_files(record: Record) -> set[str]:
    """The names of the files that a record lists as skipped, without the reasons."""
    return {entry.rpartition(" (")[0] for entry in record.get("skipped", [])}


def changed_input(before: dict[str, Any], now: dict[str, Any]) -> str:
    """Name what has made the tokens of two records of a corpus differ."""
    if "pairs" in now or "rule" in now:
        return "file of pairs" if "pairs" in now else "rule"
    if len(versions := {before.get("version"), now.get("version")} - {None}) > 1:
        return f"corpus ({' and '.join(sorted(map(str, versions)))} differ)"
    if "tokenizer" not in before:
        return "corpus" if now["tokenizer"] == BYTES else "corpus or tokenizer"
    return "corpus" if before["tokenizer"] == now["tokenizer"] else "tokenizer"
