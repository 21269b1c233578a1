"""Tokenizes a corpus once into a folder that is named after its contents."""

import hashlib
import platform
from array import array
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from lengthgen.data.cache import Record, store_once
from lengthgen.data.documents import list_files, locate, read_documents
from lengthgen.data.samples import PYTHON_SAMPLE, python_modules
from lengthgen.data.tokenizers import ByteTokenizer
from lengthgen.errors import InputError, under
from lengthgen.store.files import stamp


def token_type(size: int) -> np.dtype:
    """The smallest type that holds the tokens of a vocabulary of this size."""
    return np.min_scalar_type(size - 1).newbyteorder("<")


def tokenize_corpus(
    path: str, field: str, tokenizer: ByteTokenizer, origin: Path, cache: Path, repairs: list[str]
) -> Record:
    """Tokenize into a folder of `cache`, unless it is there already and intact, and return the corpus's record.

    `repairs` gets a sentence for each damaged file that was made again.
    """
    skipped: list[str] = []
    recoded: list[str] = []
    with under("path"):
        root = locate(path, origin)
        files = python_modules() if path == PYTHON_SAMPLE else list_files(root, skipped)
    sources = [[(str(file), stamp(file)) for file in files], skipped, field, tokenizer.digest]

    def write(folder: Path) -> Record:
        with under("path"):
            record = _write(read_documents(root, files, field, skipped, recoded), tokenizer, folder)
            if not record["tokens"]:
                left_out = f" Skipped: {', '.join(skipped[:5])}." if skipped else ""
                raise InputError(f"{root} holds no text.{left_out}")
        record |= {"skipped": skipped, "recoded": recoded, "tokenizer": tokenizer.digest}
        if path == PYTHON_SAMPLE:
            record["version"] = f"Python {platform.python_version()}"
        return record

    return store_once(cache, sources, write, repairs)


def _write(documents: Iterable[Iterable[str]], tokenizer: ByteTokenizer, folder: Path) -> Record:
    table = array("q")  # start, size and 56-bit hash of each document
    end = 0
    with (folder / "tokens.bin").open("wb") as tokens_file, (folder / "bytes.bin").open("wb") as bytes_file:
        for pieces in documents:
            start = end
            content = hashlib.sha256()
            for piece in filter(None, pieces):
                tokens, widths = tokenizer.encode(piece)
                data = tokens.astype(token_type(tokenizer.size)).tobytes()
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
    return {
        "digest": _folder_name(rows, tokenizer.size),
        "documents": len(rows),
        "tokens": end,
        "symbols": tokenizer.size,
    }


def _folder_name(rows: np.ndarray, symbols: int) -> str:
    return hashlib.sha256(rows[:, 1:].tobytes() + str(symbols).encode()).hexdigest()[:16]
