"""Keeps what is derived from the user's data in folders that are named after their contents, and checks them."""

import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from lengthgen.errors import DamagedError, InputError
from lengthgen.store.files import digest, file_digest, read_json, write_checked

DIGESTS = "digests.json"
Record = dict[str, Any]
"""What a run stores about its data. Its "digest" names the folder."""


def damaged_file(shelf: Path, record: Record) -> Path | None:
    """The first file of a record's folder that is missing or is not as it was written, if there is one."""
    file = shelf / record["digest"] / DIGESTS
    with suppress(OSError, DamagedError, KeyError, TypeError):
        for name, wanted in dict(read_json(file)["files"]).items():
            if file_digest(file := file.with_name(name)) != wanted:
                return file
        return None
    return file


def shelve(
    shelf: Path,
    sources: Any,
    write: Callable[[Path], Record],
    repairs: list[str],
    find_damage: Callable[[Path, Record], Path | None] = damaged_file,
) -> Record:
    """Have `write` fill a folder and return its record, unless these `sources` have given a sound one before.

    `repairs` gets a sentence for each damaged file that was made again.
    """
    receipt = shelf / f"read-{digest(sources)}.json"
    try:
        record = read_json(receipt)
        if find_damage(shelf, record) is None:
            return record
    except FileNotFoundError:
        pass
    except (DamagedError, KeyError, TypeError):
        repairs.append(f"{receipt} was damaged, and has been made again")

    shelf.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=shelf, prefix="partial-") as name:
        record = write(scratch := Path(name))
        write_checked(
            scratch / DIGESTS, {"files": {file.name: file_digest(file) for file in sorted(scratch.iterdir())}}
        )
        folder = shelf / record["digest"]
        if (damaged := find_damage(shelf, record)) is not None:
            repairs += [f"{damaged} was damaged, and has been made again"] * folder.exists()
            folder.mkdir(exist_ok=True)
            for file in scratch.iterdir():
                file.replace(folder / file.name)
    write_checked(receipt, record)
    return record


def sound_folder(
    shelf: Path,
    record: Record,
    what: str,
    shelve_again: Callable[[], Record],
    name_change: Callable[[Record, Record], str],
    find_damage: Callable[[Path, Record], Path | None] = damaged_file,
) -> Path:
    """A record's folder. If it is missing or damaged, it is made again, which must give the same contents.

    For errors, `what` names the user's data, and `name_change` the part of it that makes two records differ.
    """
    folder = shelf / record["digest"]
    if (damaged := find_damage(shelf, record)) is None:
        return folder
    cause = f"{damaged} is damaged, and " * folder.exists()
    try:
        found = shelve_again()
    except InputError as error:
        raise InputError(f"{cause}the {what} cannot be read: {error}") from None
    if found["digest"] != record["digest"]:
        raise InputError(f"{cause}the {name_change(record, found)} has changed since this model was trained")
    return folder
