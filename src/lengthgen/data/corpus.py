"""A tokenized corpus as memory-mapped files, and its split into training and held-out parts."""

from pathlib import Path
from typing import Any

import numpy as np

from lengthgen.data.token_files import token_type


class Corpus:
    """A tokenized corpus, split for training and tests.

    `train`, `validation` and `test` are (parts, 2): the start and the size of each part in `tokens`.
    """

    def __init__(self, folder: Path, record: dict[str, Any], held_out: float, validation: bool = False) -> None:
        self.tokens = np.memmap(folder / "tokens.bin", token_type(record["symbols"]), "r")
        widths = folder / "bytes.bin"
        self._widths = np.memmap(widths, "<u2", "r") if widths.stat().st_size else None
        self.train, self.test = split(np.load(folder / "documents.npy", allow_pickle=False), held_out)
        self.validation = self.test[:0]
        if validation:  # the tests stay as they are, and each part's start stands in for its hash
            self.train, self.validation = split(self.train[:, [0, 1, 0]], held_out)

    def count_bytes(self, places: np.ndarray) -> int:
        return places.size if self._widths is None else int(self._widths[places].sum(dtype=np.int64))


def split(documents: np.ndarray, held_out: float) -> tuple[np.ndarray, np.ndarray]:
    """Hold out about this share of the tokens, by whole documents, evenly from the longest to the shortest.

    A document that is over half the corpus is cut instead, and its end is held out. Exact copies of a
    document are used once, so none is on both sides.
    """
    fresh = np.concatenate([[True], (documents[1:, 1:] != documents[:-1, 1:]).any(1)])
    parts = documents[fresh, :2]
    tail = np.empty((0, 2), np.int64)
    testing = np.zeros(len(parts), bool)
    seen = held = 0
    if 2 * parts[0, 1] > parts[:, 1].sum():
        seen, held = int(parts[0, 1]), int(np.ceil(parts[0, 1] * held_out))
        tail = np.array([[parts[0].sum() - held, held]])
        parts[0, 1] -= held
    for row in range(len(tail), len(parts)):
        size = int(parts[row, 1])
        testing[row] = held <= held_out * seen and not (row == 1 and len(tail))
        seen, held = seen + size, held + size * int(testing[row])
    return parts[~testing], np.concatenate([tail, parts[testing]])
