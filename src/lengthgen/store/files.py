"""Writes files in full or not at all, takes their digests, and explains those that cannot be read."""

import hashlib
import json
import os
import re
import secrets
import unicodedata
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from itertools import count
from pathlib import Path
from typing import Any

from lengthgen.errors import DamagedError, InputError

FORMAT = 2
_CHECKSUM = "checksum"


@contextmanager
def replacing(path: Path, durable: bool = True) -> Iterator[Path]:
    """Yield a scratch path that takes the place of `path` once it is written."""
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(f".{path.name}.{secrets.token_hex(4)}.partial")
    try:
        yield scratch
        if durable:
            with scratch.open("rb+") as file:
                os.fsync(file.fileno())
        scratch.replace(path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None
    finally:
        scratch.unlink(missing_ok=True)


def write_bytes(path: Path, data: bytes, durable: bool = True) -> None:
    with replacing(path, durable) as scratch:
        scratch.write_bytes(data)


def numbered_names(path: Path) -> Iterator[Path]:
    """Yield a path, and then the same with -2, -3 and so on before its suffix."""
    yield path
    for number in count(2):
        yield path.with_stem(f"{path.stem}-{number}")


def set_aside(path: Path, target: Path | None = None) -> None:
    """Move a file out of the way, by default to the suffix `.damaged`. What seems damaged may be the user's."""
    if not os.path.lexists(path):
        return
    names = numbered_names(target or path.with_suffix(".damaged"))
    free = next(name for name in names if not os.path.lexists(name))
    free.parent.mkdir(exist_ok=True, parents=True)
    path.rename(free)


def _may_replace(path: Path, table: dict[str, Any]) -> bool:
    """Whether a file is missing, or is a sound record of the same kind as `table`."""
    try:
        stored = read_json(path)
    except FileNotFoundError:
        return True
    except DamagedError:
        return False
    # Some records have no checksum, and only their keys tell them from other JSON.
    return isinstance(stored, dict) and (stored == table or not stored.keys().isdisjoint(table))


def write_json(path: Path, value: Any, durable: bool = True) -> None:
    """Write a record. Anything else that has its name is set aside."""
    if not _may_replace(path, value):
        set_aside(path)
    write_bytes(path, (json.dumps(value, indent=1, ensure_ascii=False) + "\n").encode(), durable)


def write_checked(path: Path, table: dict[str, Any], durable: bool = True) -> None:
    """Write a JSON table with a checksum of its contents, which `read_json` tests."""
    as_read = json.loads(json.dumps(table))  # keys become text, and so sort in another order
    write_json(path, {**table, _CHECKSUM: digest(as_read)}, durable)


def read_json(path: Path) -> Any:
    """Read a JSON file, and refuse one that does not match its checksum. A file that has none is taken as it is."""
    try:
        value = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise DamagedError(f"{path} is damaged: {error}") from None
    if isinstance(value, dict) and _CHECKSUM in value:
        checksum = value.pop(_CHECKSUM)
        # A later format may take its checksum in another way, and `read_versioned` has the better message for it.
        is_newer = isinstance(value.get("format"), int) and value["format"] > FORMAT
        if checksum != digest(value) and not is_newer:
            raise DamagedError(f"{path} is damaged or was edited: its contents do not match their checksum")
    return value


def contains_json(path: Path, value: Any) -> bool:
    """Whether a file exists, is sound, and has exactly this value."""
    try:
        return read_json(path) == value
    except (FileNotFoundError, DamagedError):
        return False


def read_versioned(path: Path) -> dict[str, Any]:
    """Read a JSON table that names its format, and refuse a format that is newer than this release's."""
    record = read_json(path)
    if not isinstance(record, dict) or not isinstance(record.get("format"), int):
        raise DamagedError(f"{path} is damaged, or was not written by lengthgen")
    if record["format"] > FORMAT:
        raise InputError(f"{path} has format {record['format']}; this release reads up to {FORMAT}. Upgrade lengthgen.")
    return record


def digest(value: Any) -> str:
    """A short hash of JSON data."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def file_digest(path: Path) -> str:
    """The SHA-256 of a file. It is computed again only when the file has been touched."""
    return _file_digest(path.absolute(), stamp(path))


def stamp(path: Path) -> tuple[int, ...]:
    """Numbers that change whenever a file is written or replaced, even by a copy that keeps its date."""
    stat = path.stat()
    return stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns, stat.st_ino


@lru_cache(maxsize=1 << 14)
def _file_digest(path: Path, when: tuple[int, ...]) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def slug(name: str) -> str:
    """A file name for any text. Different texts get different names, also where case is ignored."""
    if re.fullmatch(r"[a-z0-9][a-z0-9_-]{0,59}", name):
        return name
    letters = unicodedata.normalize("NFKD", name).encode("ascii", "ignore").decode().lower()
    return "-".join([*re.findall(r"[a-z0-9]+", letters[:50]), digest(name)[:6]])
