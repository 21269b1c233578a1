"""Next-token prediction. A length counts every token that the model sees, BOS included."""

from pathlib import Path
from typing import Annotated, Any

import numpy as np
from numpy.random import Generator
from pydantic import Field

from lengthgen.errors import InputError
from lengthgen.ids import InputBounds
from lengthgen.spec import Length, Spec
from lengthgen.tasks.base import DataSource, Size
from lengthgen.tasks.sequences import Sequences
from lengthgen.tasks.text.corpus import Corpus, tokenize_corpus
from lengthgen.tasks.text.documents import SAMPLE
from lengthgen.tasks.text.tokenizers import BYTES, ByteTokenizer, load_tokenizer


class Text(DataSource):
    """Language modelling on a file, a folder, JSON Lines or the sample corpus."""

    class Config(Spec):
        path: Annotated[str, Field(min_length=1)] = SAMPLE
        """A text file, a JSON Lines file or a folder of either; "sample" is the sample corpus."""
        train_length: Annotated[Length, Field(ge=2)] = 64
        """Tokens in a training input."""
        tokenizer: str = BYTES
        """"bytes", or a Hugging Face tokenizer's name, folder or tokenizer.json."""
        field: str = "text"
        """The key that holds a document in JSON Lines."""
        held_out: Annotated[float, Field(gt=0, le=0.5)] = 0.1
        """The share of tokens kept for tests."""
        bos: bool = True
        """Start every input with a BOS token."""

    unit = "tokens"

    def prepare(self, origin: Path, shelf: Path) -> dict[str, Any]:
        facts = tokenize_corpus(self.config.path, self.config.field, self.config.tokenizer, origin, shelf)
        self.reopen(facts, origin, shelf)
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
        self._tokenizer: ByteTokenizer | None = None

    @property
    def corpus(self) -> Corpus:
        """The tokenized corpus. It is opened on first use, so that a model loads without it."""
        if self._corpus is None:
            folder, config = self._corpora / self._record["digest"], self.config
            if not folder.is_dir():
                found = tokenize_corpus(config.path, config.field, config.tokenizer, self._origin, self._corpora)
                if found["digest"] != self._record["digest"]:
                    raise InputError(f'the corpus "{config.path}" has changed since this model was trained')
            self._corpus = Corpus(folder, self._record, config.held_out)
            self._train_ends = self._corpus.train[:, 1].cumsum()
        return self._corpus

    @property
    def tokenizer(self) -> ByteTokenizer:
        if self._tokenizer is None:
            self._tokenizer = load_tokenizer(
                self.config.tokenizer, self._origin, self._corpora / self._record["digest"]
            )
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
        parts = self.corpus.train
        chosen = parts[np.searchsorted(self._train_ends, rng.integers(0, self._train_ends[-1], count), "right")]
        spans = np.minimum(chosen[:, 1], self.span(self.config.train_length))
        return self.windows(chosen[:, 0] + rng.integers(0, chosen[:, 1] - spans, endpoint=True), spans)

    def windows(self, starts: np.ndarray, spans: np.ndarray) -> Sequences:
        """Stretches of the corpus, each after BOS. Every token but a row's first is a target."""
        steps = np.arange(spans.max())
        real = steps < spans[:, None]
        tokens = self.corpus.tokens[starts[:, None] + steps * real].astype(np.int64) * real
        if self.config.bos:
            tokens = np.pad(tokens, ((0, 0), (1, 0)), constant_values=self.vocabulary - 1)
            real = np.pad(real, ((0, 0), (1, 0)), constant_values=True)
        return Sequences(np.asarray(tokens), real, real & (np.arange(real.shape[1]) > 0))

    def spell(self, tokens: Any) -> list[str]:
        return ["<s>" if token == self.vocabulary - 1 else self.tokenizer.spell(token) for token in tokens.tolist()]
