"""Writes the files that are made for the user, such as tables and figures, and never over a file of the user's."""

import hashlib
import os
import re
from collections import defaultdict
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from lengthgen.errors import InputError
from lengthgen.store.files import file_digest, numbered_names, set_aside, write_bytes

LEDGER = ".lengthgen-written"
_EARLIER = "earlier-report"
_MANIFESTS = ("study.json", "probe.json", "config.json", "rule.json")
_SIGNS = {
    ".csv": rb"\Amethod,",
    ".html": rb"lengthgen",
    ".tex": rb"\A% Written by lengthgen",
    ".svg": rb"Matplotlib",
    ".pdf": rb"Matplotlib",
    ".txt": rb"\AFound a rule",
}
"""What each kind of file holds if a release without a ledger wrote it."""


class Outputs:
    """The files that commands have written for the user in a folder and below it.

    The folder's ledger has a line with the digest and the name of each. A file is ours only while it matches a line.
    Lines are only ever added, and before the file is written. So after a kill both the earlier file and the new one are
    known, and commands that write at the same time need no lock.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._digests = _read_ledger(folder)

    def write(self, path: Path, data: bytes, durable: bool = True) -> None:
        """Write a file under exactly this name, or refuse if the user's file has the name."""
        digest = hashlib.sha256(data).hexdigest()
        if not (path.is_file() and file_digest(path) == digest):
            self.require_free(path)
            if self._is_inherited(path):
                set_aside(path, self.folder / _EARLIER / path.relative_to(self.folder))
        self._record(path, digest, durable)
        write_bytes(path, data, durable)

    def free_name(self, path: Path, taken: Collection[Path] = ()) -> Path:
        """This name, or the first with a number after it, that neither is `taken` nor holds a file of the user's."""
        return next(name for name in numbered_names(path) if name not in taken and not self._is_users(name))

    def require_free(self, *paths: Path) -> None:
        for path in paths:
            if self._is_users(path):
                raise InputError(
                    f"{path} was changed, or was not written by lengthgen, so it is not replaced. "
                    "Rename or delete it, and run the command again."
                )

    def remove(self, path: Path) -> None:
        """Delete a file if it is ours."""
        if self._is_ours(path):
            path.unlink(missing_ok=True)

    def remove_others(self, folder: Path, kept: Collection[Path]) -> None:
        """Delete our other files in a folder, which would pass for a part of the newest report."""
        for path in list(self._digests):
            if path.parent == folder and path not in kept:
                self.remove(path)

    def _is_ours(self, path: Path) -> bool:
        if not _is_plain_file(path):
            return False
        digest = file_digest(path)
        if digest not in self._digests.get(path, ()):
            self._digests = _read_ledger(self.folder)  # another command may have just written the file
        # A power cut can leave a file empty if it was not synced.
        return path in self._digests and (digest in self._digests[path] or path.stat().st_size == 0)

    def _is_inherited(self, path: Path) -> bool:
        """Whether a file seems to be from a release without a ledger. Nothing tells if the user has changed it."""
        if path in self._digests or not _is_plain_file(path) or path.suffix not in _SIGNS:
            return False
        has_manifest = any((self.folder / name).is_file() for name in _MANIFESTS)
        return has_manifest and re.search(_SIGNS[path.suffix], path.read_bytes()) is not None

    def _is_users(self, path: Path) -> bool:
        return os.path.lexists(path) and not self._is_ours(path) and not self._is_inherited(path)

    def _record(self, path: Path, digest: str, durable: bool) -> None:
        if digest in self._digests[path]:
            return
        self.folder.mkdir(parents=True, exist_ok=True)
        with (self.folder / LEDGER).open("ab") as ledger:
            # The newline comes first, to end a line that a full disk has cut short.
            ledger.write(f"\n{digest}  {path.relative_to(self.folder).as_posix()}".encode())
            if durable:
                ledger.flush()
                os.fsync(ledger.fileno())
        self._digests[path].add(digest)


def _read_ledger(folder: Path) -> dict[Path, set[str]]:
    """The digests of all that was ever written under each name."""
    digests = defaultdict(set)
    with suppress(FileNotFoundError):
        lines = (folder / LEDGER).read_text("utf-8", "replace")
        for digest, name in re.findall(r"^([0-9a-f]{64})  (.+)$", lines, re.MULTILINE):
            digests[folder / name].add(digest)
    return digests


def _is_plain_file(path: Path) -> bool:
    return path.is_file() and not path.is_symlink()
