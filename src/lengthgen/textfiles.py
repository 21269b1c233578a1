"""Reads text files as people save them: any byte-order mark or line ending, UTF-16, Windows-1252, gzip."""

import codecs
import gzip
import io
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from lengthgen.errors import InputError

_BLOCK = 1 << 20
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF8, "utf-8-sig"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_CONTROLS = bytes(set(range(32)) - set(b"\t\n\v\f\r\x1a\x1b"))


class NotTextError(InputError):
    """An error for a file that holds binary data."""


@contextmanager
def open_text(path: Path) -> Iterator[IO[str]]:
    """Open a text file for streaming, with every line ending read as a newline."""
    try:
        encoding = _detect(path)
        with io.TextIOWrapper(_open_bytes(path), encoding=encoding) as stream:
            yield stream
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not valid {error.encoding} throughout. Save it again as UTF-8.") from None
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise InputError(f"{path} is a damaged gzip file: {error}") from None


def read_text(path: Path, most: int) -> str:
    with open_text(path) as stream:
        text = stream.read(most + 1)
    if len(text) > most:
        raise InputError(f"{path} has more than {most:,} characters, which is the limit")
    return text


def decode(data: bytes) -> str:
    """Decode text that arrived through a pipe."""
    return data.decode(_from_start(data[:4096]) or "utf-8", errors="replace")


def _open_bytes(path: Path) -> Any:
    try:
        with path.open("rb") as file:
            zipped = file.read(2) == b"\x1f\x8b"
        return gzip.open(path) if zipped else path.open("rb")
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None


def _from_start(start: bytes) -> str | None:
    for mark, encoding in _MARKS:
        if start.startswith(mark):
            return encoding
    # UTF-16 with no mark: Latin text then has a zero in every other byte.
    for zeros, letters, encoding in (
        (start[1::2], start[::2], "utf-16-le"),
        (start[::2], start[1::2], "utf-16-be"),
    ):
        if len(zeros) > 1 and zeros.count(0) > 0.7 * len(zeros) and not _is_binary(letters):
            return encoding
    return None


def _is_binary(start: bytes) -> bool:
    """Whether a file that starts so is binary. A stray control character, even a NUL, does not make it so."""
    controls = len(start) - len(start.translate(None, _CONTROLS))
    return controls > max(len(start) // 20, 1) or start.count(0) > max(len(start) // 200, 1)


def _detect(path: Path) -> str:
    with _open_bytes(path) as file:
        block = file.read(_BLOCK)
        if encoding := _from_start(block[:4096]):
            return encoding
        if _is_binary(block[:8192]) or block.startswith(b"%PDF-"):
            raise NotTextError(f"{path} is not a text file")
        decoder = codecs.getincrementaldecoder("utf-8")(errors="surrogateescape")
        valid = invalid = 0
        while True:
            text = decoder.decode(block, final=not block)
            if not text.isascii():
                stray = len(text) - len(text.encode("utf-8", "ignore").decode())
                invalid += stray
                valid += len(text) - len(text.encode("ascii", "ignore")) - stray
            if not block:
                break
            block = file.read(_BLOCK)
    if not invalid:
        return "utf-8"
    # Windows-1252 text forms a valid UTF-8 sequence only by rare chance.
    if valid * 20 < invalid:
        return "cp1252"
    raise InputError(f"{path} mixes UTF-8 with another encoding, so some letters are unclear. Save it as UTF-8.")
