"""Keeps what is derived from the user's data in folders that are named after their contents, and checks them."""

import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from lengthgen.errors import DamagedError
from lengthgen.store import migrate
from lengthgen.store.files import digest, file_digest, read_json, set_aside, write_checked

_DIGESTS = "digests.json"
Record = dict[str, Any]
"""What a run stores about its data. Its "digest" names the folder."""


def damaged_file(cache: Path, record: Record) -> Path | None:
    """The first file of a record's folder that is missing or is not as it was written, if there is one."""
    file = cache / record["digest"] / _DIGESTS
    try:
        if not file.exists():
            return migrate.damaged_corpus_file(file.parent, record)
        for name, wanted in dict(read_json(file)["files"]).items():
            file = file.with_name(name)
            if file_digest(file) != wanted:
                return file
    except (OSError, DamagedError, KeyError, TypeError):
        return file
    return None


def store_once(cache: Path, sources: Any, write: Callable[[Path], Record], repairs: list[str]) -> Record:
    """Have `write` fill a folder and return its record, unless these `sources` have given an intact folder before.

    `repairs` gets a sentence for each damaged file that was made again.
    """
    # A folder's name is known only once the data has been read. The receipt saves reading the data again.
    receipt = cache / f"read-{digest(sources)}.json"
    try:
        record = read_json(receipt)
        if damaged_file(cache, record) is None:
            return record
    except FileNotFoundError:
        pass
    except (DamagedError, KeyError, TypeError):
        repairs.append(f"{receipt} was damaged, and has been made again")

    cache.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=cache, prefix="partial-") as name:
        scratch = Path(name)
        record = write(scratch)
        digests = {file.name: file_digest(file) for file in sorted(scratch.iterdir())}
        write_checked(scratch / _DIGESTS, {"files": digests})
        folder = cache / record["digest"]
        damaged = damaged_file(cache, record)
        if damaged is not None:  # an intact folder is left alone, since other processes may be reading it
            if folder.exists():
                repairs.append(f"{damaged} was damaged, and has been made again")
            folder.mkdir(exist_ok=True)
            for file in scratch.iterdir():
                target = folder / file.name
                if target.exists() and file_digest(target) != file_digest(file):
                    set_aside(target)
                file.replace(target)
    write_checked(receipt, record)
    return record
