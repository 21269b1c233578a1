"""Imports a user's file, and again whenever it or a file that it uses has changed."""

import importlib
import sys
import traceback
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from types import ModuleType

from lengthgen.errors import InputError, describe
from lengthgen.plugins.imports import imported_modules
from lengthgen.plugins.tracking import digest_matches, digest_of, is_users, names_in, watch


class Plugin:
    """A user's file as it was imported, with the other files of theirs that it has imported or read so far."""

    def __init__(self, source: Path) -> None:
        self.source, self.digest = source, digest_of(source)
        spec = spec_from_file_location(f"lengthgen_user_{self.digest[:16]}", source.with_suffix(".py"))
        assert spec is not None
        self.module = sys.modules[spec.name] = module_from_spec(spec)
        self._log, before = watch(self.module, is_plugin=True), set(sys.modules)
        with _finding_neighbours(source):
            try:
                self._execute()
            finally:
                new = ((name, sys.modules[name]) for name in sys.modules.keys() - before)
                _LOADED.update({name: (self, place) for name, module in new if (place := _users_place(module))})
            helpers = imported_modules(source)
        self._refuse_namesakes()
        # Those that a function imports later must be read again too, once they have changed.
        _LOADED.update({name: (self, file) for name, file in helpers.items() if name not in sys.modules})
        self._log.read |= {file: digest_of(file) for file in helpers.values()}
        names = {*helpers, *(name for name, (plugin, _) in _LOADED.items() if plugin is self)}
        self._logs = {self._log, *(watch(sys.modules[name]) for name in names & sys.modules.keys())}
        for log in self._logs:  # a module that was loaded before remembers what it read then
            log.forget_changed()
        self.read_at_import = frozenset(self.files())

    def files(self) -> dict[str, str]:
        """The digest of each other file. Those in this file's folder are named from there, and others in full."""
        read = {file: digest for log in self._logs for file, digest in log.read.items()}
        outputs = {self.source}.union(*(log.written for log in self._logs))
        return {self.name_of(file): read[file] for file in sorted(read.keys() - outputs)}

    def name_of(self, file: Path) -> str:
        folder = self.source.parent
        return (file.relative_to(folder) if file.is_relative_to(folder) else file).as_posix()

    def has_listed(self, folder: Path) -> bool:
        """Whether the code has listed this folder's files, so that a new one there is a new input."""
        return any(folder in log.listed for log in self._logs)

    def pin(self, digests: Mapping[Path, str]) -> None:
        """Refuse these files, now and whenever the code reads one later, unless they have these digests."""
        for log in self._logs:
            log.pinned |= digests
            for file, digest in log.read.items():
                log.note_read(file, digest)

    def is_current(self) -> bool:
        """Whether every file is still as it was read, and every folder as it was listed."""
        known = {self.source: self.digest} | self._log.pinned
        known |= {self.source.parent / name: digest for name, digest in self.files().items()}
        listed = all(names_in(folder) == names for log in self._logs for folder, names in log.listed.items())
        return listed and all(digest_matches(file, digest) for file, digest in known.items())

    def _refuse_namesakes(self) -> None:
        """Refuse to go on if Python gives the code another of the user's modules in place of the one beside it."""
        for name, file in imported_modules(self.source).items():
            if (
                "." not in name
                and (own := _neighbour(name, self.source.parent))
                and not digest_matches(file, digest_of(own))
            ):
                del sys.modules[self.module.__name__]
                raise InputError(
                    f"{self.source.name} imports {name}, and would get {file} in place of {own}. "
                    "Start Python in another folder without importing that module, or rename one of the two."
                )

    def _execute(self) -> None:
        source = self.source
        try:
            # Not the import system's loader: its bytecode cache misses edits made within a second.
            exec(compile(source.read_bytes(), str(source), "exec"), vars(self.module))
        except Exception as error:
            del sys.modules[self.module.__name__]
            lines = [f.lineno for f in traceback.extract_tb(error.__traceback__) if f.filename == str(source)]
            place = f", line {lines[-1]}" if lines else ""
            raise InputError(f"{source.name}{place} failed to import: {describe(error)}") from error


_PLUGINS: dict[Path, Plugin] = {}
_LOADED: dict[str, tuple[Plugin, Path]] = {}
"""Each of the user's modules that a plug-in has brought into `sys.modules`, with that plug-in and its own place."""


def import_plugin(source: Path) -> Plugin:
    """Import a file. While nothing that it uses has changed, it keeps its module and so its classes."""
    if source in _PLUGINS and _PLUGINS[source].is_current():
        return _PLUGINS[source]
    _PLUGINS.pop(source, None)
    current = {plugin for plugin in _PLUGINS.values() if plugin.is_current()}
    for name, (plugin, place) in list(_LOADED.items()):
        folder = plugin.source.parent
        # Python would hand out an edited module again, and another folder's module of the same name.
        if plugin not in current or (folder != source.parent and place.is_relative_to(folder)):
            del _LOADED[name]
            sys.modules.pop(name, None)
    plugin = _PLUGINS[source] = Plugin(source)
    return plugin


def _neighbour(name: str, folder: Path) -> Path | None:
    """The file of the module of this name in a folder, if there is one."""
    spec = PathFinder.find_spec(name, [str(folder)])
    return Path(spec.origin) if spec is not None and spec.origin is not None else None


class _NeighboursFirst:
    """Finds the modules of one folder before the user's others of the same name, but never before a library."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        usual = PathFinder.find_spec(name) if path is None and _neighbour(name, self.folder) else None
        shadowed = usual is not None and usual.origin is not None and is_users(Path(usual.origin).absolute())
        return PathFinder.find_spec(name, [str(self.folder)]) if shadowed else None


@contextmanager
def _finding_neighbours(source: Path) -> Iterator[None]:
    """Let imports find the modules beside a file, and leave no bytecode, which could outlast a quick edit."""
    sys.path.append(folder := str(source.parent))
    sys.meta_path.insert(0, finder := _NeighboursFirst(source.parent))
    importlib.invalidate_caches()
    writing, sys.dont_write_bytecode = sys.dont_write_bytecode, True
    try:
        yield
    finally:
        sys.dont_write_bytecode = writing
        sys.meta_path.remove(finder)
        if folder in sys.path:  # the last such entry, since the file may have added its folder too
            del sys.path[-1 - sys.path[::-1].index(folder)]


def _users_place(module: ModuleType) -> Path | None:
    """The file or the folder of a module, if it is the user's."""
    spec = getattr(module, "__dict__", {}).get("__spec__")
    places = [] if spec is None else [spec.origin] if spec.has_location else spec.submodule_search_locations or []
    return next((place for place in map(Path, places) if is_users(place.absolute())), None)
