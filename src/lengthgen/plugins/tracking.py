"""Notes which of the user's files their code opens, through Python's audit events."""

import hashlib
import os
import sys
import sysconfig
from collections.abc import Iterator
from dataclasses import dataclass, field
from importlib.util import source_from_cache
from pathlib import Path
from types import FrameType, ModuleType
from typing import Any

from lengthgen.errors import InputError
from lengthgen.store.files import file_digest

_EVENTS = frozenset({"open", "sqlite3.connect", "os.listdir", "os.scandir"})
_WRITING = os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_APPEND
"""Without any of these flags a file is an input, even if it is open for writing too, as `np.memmap` opens one."""
_NOT_THE_USERS = [
    *(Path(sysconfig.get_path(name)) for name in ("stdlib", "platstdlib")),
    Path(__file__).parents[1],
    *map(Path, ("/proc", "/sys", "/dev", "/etc")),
    Path.home() / ".cache",
]
_LIBRARY_FOLDERS = ("site-packages", "dist-packages", "__pycache__", "torchinductor_")
_ON_BEHALF = tuple(
    f"lengthgen.{name}" for name in ("plugins.loading", "config.registry", "encodings", "patterns", "weightings")
)
"""Our modules through which one plug-in loads another."""


@dataclass(eq=False)
class FileLog:
    """What one of the user's modules has done with the user's files."""

    of_plugin: bool
    """Whether a study names the module. What other modules do at its call then goes to this log, and not to theirs."""
    read: dict[Path, str] = field(default_factory=dict)
    """The digest of each file when it was first read."""
    written: set[Path] = field(default_factory=set)
    listed: dict[Path, frozenset[str]] = field(default_factory=dict)
    """The folders whose files were listed, each with the names that it held."""
    pinned: dict[Path, str] = field(default_factory=dict)
    """Files that may be read only while they have these digests."""

    def note_read(self, path: Path, digest: str) -> None:
        if path not in self.written and digest != self.pinned.get(path, digest):
            raise InputError(f"{path} has changed since this run began")
        self.read.setdefault(path, digest)

    def forget_changed(self) -> None:
        for known in (self.read, self.pinned):
            for file in [file for file, digest in known.items() if not digest_matches(file, digest)]:
                del known[file]
        self.listed = {folder: _names_in(folder) for folder in self.listed}

    def listings_match(self) -> bool:
        return all(_names_in(folder) == names for folder, names in self.listed.items())


_WATCHED: dict[int, tuple[ModuleType, FileLog]] = {}
"""By the id of a module's globals, which is how a frame names its module. Holding the module keeps that id in use."""


def digest_of(file: Path) -> str:
    """The SHA-256 of one of the user's files. For Python source, the line endings do not count."""
    if file.suffix.lower() != ".py":
        return file_digest(file)
    return hashlib.sha256(file.read_bytes().replace(b"\r\n", b"\n")).hexdigest()


def digest_matches(file: Path, digest: str) -> bool:
    """Whether a file is there, and has this digest."""
    return file.is_file() and digest_of(file) == digest


def _names_in(folder: Path) -> frozenset[str]:
    return frozenset(entry.name for entry in folder.glob("*"))


def is_users(path: Path) -> bool:
    """Whether a file is the user's own, and not part of Python, an installed library, a cache or the system."""
    installed = any(path.is_relative_to(folder) for folder in _NOT_THE_USERS)
    return not installed and not any(part.startswith(_LIBRARY_FOLDERS) for part in path.parts)


def watch(module: ModuleType, is_plugin: bool = False) -> FileLog:
    """Return the log of the files that the module's code opens, from the first such call on."""
    if not _WATCHED:  # Python cannot remove a hook, so a process without plug-ins never gets it
        sys.addaudithook(_audit)
    _, log = _WATCHED.setdefault(id(vars(module)), (module, FileLog(is_plugin)))
    return log


def _audit(event: str, arguments: tuple[Any, ...]) -> None:
    if event not in _EVENTS or not isinstance(arguments[0], str | bytes | os.PathLike):
        return
    caller = sys._getframe().f_back
    logs = set(_logs_of_callers(caller))
    if caller is None or not logs:
        return
    path = Path(os.path.normpath(Path(os.fsdecode(arguments[0])).absolute()))
    if path.suffix == ".pyc" and path.parent.name == "__pycache__" and path.name.count(".") == 2:
        path = Path(source_from_cache(str(path)))  # with bytecode at hand, Python never opens the source
    if not is_users(path):
        return
    of_plugins = {log for log in logs if log.of_plugin}
    for log in of_plugins or logs:
        if event.startswith("os."):
            if not caller.f_globals["__name__"].startswith("importlib"):  # it lists every folder that it searches
                log.listed.setdefault(path, _names_in(path))
        elif event == "open" and arguments[2] & _WRITING:
            log.written.add(path)
        elif path.is_file() and os.access(path, os.R_OK):
            log.note_read(path, digest_of(path))


def _logs_of_callers(frame: FrameType | None) -> Iterator[FileLog]:
    """Yield the log of each watched module on the stack, unless the file is opened for somebody else's own needs."""
    while frame is not None:
        name = str(frame.f_globals.get("__name__"))
        watched = _WATCHED.get(id(frame.f_globals))
        if watched is not None:
            yield watched[1]
        elif name == "linecache" or (name.startswith("lengthgen.") and name not in _ON_BEHALF):
            return  # a traceback reads the source, or we read a file of our own
        elif frame.f_code.co_name == "<module>" and not is_users(Path(frame.f_code.co_filename)):
            return  # a library reads its settings while it is imported
        frame = frame.f_back
