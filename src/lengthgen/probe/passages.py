"""Picks the stretches of text that a probe scores. The choice depends on the documents' contents alone."""

import hashlib
from dataclasses import dataclass
from itertools import zip_longest
from pathlib import Path

import numpy as np

from lengthgen.data.documents import file_notices, list_files, locate, read_documents
from lengthgen.data.tokenizers import HFTokenizer
from lengthgen.errors import InputError

SCREENED = 2
"""Passages on which methods are chosen."""
_CHARACTERS_A_TOKEN = 16
"""A bound on the characters of a token, which limits what is held of one document."""


@dataclass
class Passage:
    """A stretch of one document, as tokens."""

    tokens: np.ndarray
    widths: np.ndarray
    """The bytes of text that each token covers."""

    @property
    def digest(self) -> str:
        return hashlib.sha256(self.tokens.tobytes()).hexdigest()[:16]


@dataclass
class PassageSelection:
    """The passages that a corpus offers to a probe."""

    documents: list[list[Passage]]
    """Each long enough document's passages, from its start."""
    corpus: str
    """A digest of all documents."""
    notices: list[str]
    """What the user should know about how its files were read."""

    def __len__(self) -> int:
        return sum(map(len, self.documents))

    def split(self, wanted: int, screening: bool) -> tuple[list[Passage], list[Passage]]:
        """Split into passages to report on and others to choose methods on. Only a lone document serves both."""
        sources = self.documents if len(self.documents) > 1 else [[passage] for passage in self.documents[0]]
        spare = min(SCREENED, max(len(sources) - wanted, len(sources) // 3, 1), len(sources) - 1) if screening else 0
        cut = len(sources) - spare
        return _in_turns(sources[:cut])[:wanted], _in_turns(sources[cut:])[:SCREENED]


def _in_turns(documents: list[list[Passage]]) -> list[Passage]:
    return [passage for turn in zip_longest(*documents) for passage in turn if passage is not None]


def select(path: str, field: str, tokenizer: HFTokenizer, span: int, wanted: int) -> PassageSelection:
    """Pick the passages in one pass over the corpus, from the long enough documents with the lowest hashes."""
    skipped: list[str] = []
    recoded: list[str] = []
    root, most = locate(path, Path()), wanted + SCREENED
    kept: dict[int, list[Passage]] = {}
    total = count = 0
    for pieces in read_documents(root, list_files(root, skipped), field, skipped, recoded):
        content, start, size = hashlib.sha256(), [], 0
        for piece in pieces:
            content.update(data := piece.encode())
            start += [piece] * (size < span * most * _CHARACTERS_A_TOKEN)
            size += len(data)
        rank = int.from_bytes(content.digest()[:8])
        total, count = total + rank * bool(size), count + bool(size)
        if size < span or (len(kept) == most and rank >= max(kept)):
            continue
        tokens, widths = tokenizer.encode("".join(start))
        if parts := [slice(end - span, end) for end in range(span, len(tokens) + 1, span)[:most]]:
            kept[rank] = [Passage(tokens[part].astype(np.int64), widths[part].copy()) for part in parts]
            kept = dict(sorted(kept.items())[:most])
    if not count:
        raise InputError(f"{root} holds no text." + f" Skipped: {', '.join(skipped[:5])}." * bool(skipped))
    return PassageSelection(list(kept.values()), f"{total % 2**64:016x}", file_notices(skipped, recoded))
