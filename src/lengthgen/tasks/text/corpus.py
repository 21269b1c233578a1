"""A corpus tokenized once into memory-mapped files, and its split into training and held-out parts."""

import hashlib
import shutil
import tempfile
from array import array
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from lengthgen.errors import InputError, under
from lengthgen.store.files import digest, read_json, write_json
from lengthgen.tasks.text.documents import list_files, locate, read_documents
from lengthgen.tasks.text.tokenizers import ByteTokenizer, load_tokenizer


def _token_type(size: int) -> np.dtype:
    return np.min_scalar_type(size - 1).newbyteorder("<")


def tokenize_corpus(path: str, field: str, tokenizer_name: str, origin: Path, corpora: Path) -> dict[str, Any]:
    """Tokenize into a folder of `corpora` named after the contents, unless the same files are there already."""
    skipped: list[str] = []
    with under("path"):
        root = locate(path, origin)
        files = list_files(root, skipped)
    stamps = [(str(file), (stat := file.stat()).st_size, stat.st_mtime_ns) for file in files]
    receipt = corpora / f"read-{digest([stamps, skipped, field, tokenizer_name])}.json"
    if receipt.exists() and (corpora / (record := read_json(receipt))["digest"]).is_dir():
        return record

    tokenizer = load_tokenizer(tokenizer_name, origin)
    corpora.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=corpora, prefix="partial-") as scratch:
        folder = Path(scratch) / "corpus"
        folder.mkdir()
        with under("path"):
            record = _write(read_documents(root, files, field, skipped), tokenizer, folder)
            if not record["tokens"]:
                left_out = f" Skipped: {', '.join(skipped[:5])}." if skipped else ""
                raise InputError(f"{root} holds no text.{left_out}")
        record["skipped"] = skipped
        if not (corpora / record["digest"]).exists():
            shutil.move(folder, corpora / record["digest"])
    write_json(receipt, record)
    return record


def _write(documents: Iterable[Iterable[str]], tokenizer: ByteTokenizer, folder: Path) -> dict[str, Any]:
    table = array("q")  # start, size and hash of each document
    end = 0
    with (folder / "tokens.bin").open("wb") as tokens_file, (folder / "bytes.bin").open("wb") as bytes_file:
        for pieces in documents:
            start, content = end, hashlib.sha256()
            for piece in filter(None, pieces):
                tokens, widths = tokenizer.encode(piece)
                data = tokens.astype(_token_type(tokenizer.size)).tobytes()
                tokens_file.write(data)
                content.update(data)
                if widths is not None:
                    bytes_file.write(widths.clip(max=65535).astype("<u2").tobytes())
                end += len(tokens)
            if end > start:
                table.extend([start, end - start, int.from_bytes(content.digest()[:7])])
    # Longest first, then by content: the names and order of the files change nothing.
    rows = np.array(table, "<i8").reshape(-1, 3)
    rows = rows[np.lexsort((rows[:, 2], -rows[:, 1]))]
    np.save(folder / "documents.npy", rows)
    tokenizer.save(folder)
    name = hashlib.sha256(rows[:, 1:].tobytes() + str(tokenizer.size).encode()).hexdigest()[:16]
    return {"digest": name, "documents": len(rows), "tokens": end, "symbols": tokenizer.size}


class Corpus:
    """A tokenized corpus, split for training and tests.

    `train` and `test` are (parts, 2): the start and the size of each part in `tokens`.
    """

    def __init__(self, folder: Path, record: dict[str, Any], held_out: float) -> None:
        self.tokens = np.memmap(folder / "tokens.bin", _token_type(record["symbols"]), "r")
        if len(self.tokens) != record["tokens"]:
            raise InputError(f"{folder} is damaged. Delete it, and the corpus is tokenized again.")
        widths = folder / "bytes.bin"
        self._widths = np.memmap(widths, "<u2", "r") if widths.stat().st_size else None
        self.train, self.test = split(np.load(folder / "documents.npy", allow_pickle=False), held_out)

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
