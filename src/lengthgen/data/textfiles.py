"""Reads text files as people save them: in any common encoding, with any line ending, and gzipped."""

import gzip
import io
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import IO, Any

import chardet

from lengthgen.errors import InputError

_BLOCK = 1 << 12
_MOST_BLOCKS = 256
_ENCODINGS = """
    ascii utf-8 utf-8-sig utf-16 utf-16-le utf-16-be utf-32 utf-32-le utf-32-be
    cp1250 cp1251 cp1252 cp1253 cp1254 cp1255 cp1256 cp1257 cp1258 cp874 cp866 koi8-r koi8-u iso8859-2 iso8859-5
    cp932 shift_jis_2004 euc_jis_2004 gb18030 big5hkscs cp949 euc_kr
""".split()  # noqa: SIM905
"""What chardet may choose from. With its rarer encodings too, it misreads Windows-1252 text that has few accents."""
_ESCAPE_ENCODINGS = ["iso2022_jp_2", "iso2022_jp_2004", "iso2022_jp_ext", "iso2022_kr"]
_ESCAPE = re.compile(rb"\x1b\$[@AB()]")
"""Where ISO 2022, which has only the bytes of ASCII, switches to a Japanese or Korean character set."""
_USUAL = "Windows-1252"
_HEAD_START = 0.02
"""Another encoding must beat the usual one by this much. chardet takes a table of numbers with one "é" for Thai."""
_TERMINAL_CODES = bytes.maketrans(b"\v\f\x1a\x1b", b"    ")
"""Page breaks, colours in a log and DOS's end of file, which chardet does not expect in plain text."""


class NotTextError(InputError):
    """An error for a file that holds binary data."""


@contextmanager
def open_text(path: Path) -> Iterator[io.TextIOWrapper]:
    """Open a text file for streaming, with every line ending read as a newline. The stream names its `encoding`."""
    try:
        with _open_bytes(path) as file, _as_text(file, str(path)) as stream:
            yield stream
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise InputError(f"{path} is a damaged gzip file: {error}") from None


def decode(data: bytes, name: str) -> str:
    """Decode text that arrived through a pipe. `name` is what errors call it."""
    with _as_text(io.BytesIO(data), name) as stream:
        return stream.read()


def is_utf8(stream: io.TextIOWrapper) -> bool:
    return stream.encoding.lower().startswith("utf-8")


def mixed_encoding_error(name: str, encoding: str) -> InputError:
    return InputError(
        f"{name} mixes {encoding.upper()} with other bytes, so some letters are unclear. Save it as UTF-8."
    )


def _open_bytes(path: Path) -> Any:
    try:
        with path.open("rb") as file:
            zipped = file.read(2) == b"\x1f\x8b"
        return gzip.open(path) if zipped else path.open("rb")
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None


@contextmanager
def _as_text(file: IO[bytes], name: str) -> Iterator[io.TextIOWrapper]:
    stream = io.TextIOWrapper(file, _find_encoding(file, name))
    stream.seek(0)
    try:
        yield stream
    except UnicodeDecodeError:
        raise mixed_encoding_error(name, stream.encoding) from None


def _find_encoding(file: IO[bytes], name: str) -> str:
    # chardet tells code pages apart by the first 16 KB that it is given, so it is not given long stretches of ASCII.
    sample = file.read(_BLOCK) + b"".join(islice(_telling_blocks(file), _MOST_BLOCKS))
    if sample.isascii() and _ESCAPE.search(sample):
        guess = chardet.detect(sample, max_bytes=len(sample) + 1, include_encodings=_ESCAPE_ENCODINGS)
        if guess["encoding"] is not None:
            return guess["encoding"]
    sample = sample.translate(_TERMINAL_CODES)
    guesses = chardet.detect_all(sample, ignore_threshold=True, max_bytes=len(sample) + 1, include_encodings=_ENCODINGS)
    best = max(guesses, key=lambda guess: guess["confidence"] + (_HEAD_START if guess["encoding"] == _USUAL else 0))
    encoding = best["encoding"]
    if encoding is None:
        raise NotTextError(f"{name} is not a text file")
    # chardet names a code page for ASCII that has a control character, such as a backspace.
    if sample.isascii() and not encoding.lower().startswith("utf"):
        return "utf-8"
    # One stray byte makes chardet rule out UTF-8, and a code page would then garble every other letter.
    if not encoding.lower().startswith("utf") and _holds_utf8(file, encoding):
        raise mixed_encoding_error(name, "UTF-8")
    return encoding


def _telling_blocks(file: IO[bytes]) -> Iterator[bytes]:
    """Yield the blocks that are not plain ASCII."""
    while block := file.read(_BLOCK):
        if not block.isascii() or _ESCAPE.search(block):
            yield block


def _holds_utf8(file: IO[bytes], encoding: str) -> bool:
    """Whether more of a file's letters are valid UTF-8 than text in `encoding` forms by chance."""
    file.seek(0)
    non_ascii = invalid = 0
    for block in _telling_blocks(file):
        text = block.decode("utf-8", "replace")
        non_ascii += len(text) - len(text.encode("ascii", "ignore"))
        invalid += text.count("\ufffd")
    seldom_by_chance = encoding.lower().startswith(("windows", "iso", "koi8"))
    return (non_ascii - invalid) * (20 if seldom_by_chance else 1) > invalid
