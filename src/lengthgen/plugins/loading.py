"""Imports a user's file, and again whenever it or a file that it uses has changed."""

import ast
import importlib
import sys
import traceback
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import find_spec, module_from_spec, resolve_name, spec_from_file_location
from pathlib import Path
from types import ModuleType

from lengthgen.errors import InputError, describe
from lengthgen.plugins.tracking import FileLog, digest_matches, digest_of, is_users, watch


class Plugin:
    """A user's file as it was imported, with the other files of theirs that it has imported or read so far."""

    def __init__(self, source: Path) -> None:
        self.source = source
        self.digest = digest_of(source)
        spec = spec_from_file_location(f"lengthgen_user_{self.digest[:16]}", source.with_suffix(".py"))
        assert spec is not None
        self.module = sys.modules[spec.name] = module_from_spec(spec)
        self._log = watch(self.module, is_plugin=True)
        with _finding_neighbours(source):
            self._execute()
            helpers = _imported_modules(source)
        self._refuse_namesakes()
        self._logs = {self._log, *self._watch_helpers(helpers)}
        for log in self._logs:  # a module that was loaded before remembers what it read then
            log.forget_changed()
        self.read_at_import = frozenset(self.files())

    def files(self) -> dict[str, str]:
        """The digest of each other file, by its path: relative within the plug-in's folder, and absolute elsewhere."""
        read = {}
        left_out = {self.source}
        for log in self._logs:
            read.update(log.read)
            left_out.update(log.written)  # a file that the code writes is no input
        return {self._name_of(file): read[file] for file in sorted(read.keys() - left_out)}

    def has_listed(self, folder: Path) -> bool:
        """Whether the code has listed this folder's files, so that a new file there is a new input."""
        return any(folder in log.listed for log in self._logs)

    def pin(self, digests: Mapping[Path, str]) -> None:
        """Refuse these files, now and whenever the code reads them later, unless they have these digests."""
        for log in self._logs:
            log.pinned |= digests
            for file, digest in log.read.items():
                log.note_read(file, digest)

    def is_current(self) -> bool:
        """Whether every file is still as it was read, and every folder as it was listed."""
        known = {self.source: self.digest} | self._log.pinned
        known |= {self.source.parent / name: digest for name, digest in self.files().items()}
        same_listings = all(log.listings_match() for log in self._logs)
        return same_listings and all(digest_matches(file, digest) for file, digest in known.items())

    def _name_of(self, file: Path) -> str:
        folder = self.source.parent
        return (file.relative_to(folder) if file.is_relative_to(folder) else file).as_posix()

    def _execute(self) -> None:
        """Run the file, and note which of the user's modules it loads."""
        source = self.source
        before = set(sys.modules)
        try:
            # Not the import system's loader: its bytecode cache misses edits made within a second.
            exec(compile(source.read_bytes(), str(source), "exec"), vars(self.module))
        except Exception as error:
            del sys.modules[self.module.__name__]
            lines = [f.lineno for f in traceback.extract_tb(error.__traceback__) if f.filename == str(source)]
            place = f", line {lines[-1]}" if lines else ""
            raise InputError(f"{source.name}{place} failed to import: {describe(error)}") from error
        finally:  # after a failure too, since the user may mend one of those modules
            for name in sys.modules.keys() - before:
                location = _users_location(sys.modules[name])
                if location is not None:
                    _LOADED[name] = (self, location)

    def _refuse_namesakes(self) -> None:
        """Refuse to go on if Python gives the code another of the user's modules in place of its neighbour."""
        for name, file in _imported_modules(self.source).items():
            own = None if "." in name else _neighbour(name, self.source.parent)
            if own is not None and not digest_matches(file, digest_of(own)):
                del sys.modules[self.module.__name__]
                raise InputError(
                    f"{self.source.name} imports {name}, and would get {file} in place of {own}. "
                    "Start Python in another folder without importing that module, or rename one of the two."
                )

    def _watch_helpers(self, helpers: dict[str, Path]) -> list[FileLog]:
        """Count the user's modules that the file imports among its inputs, and return the logs of the loaded ones."""
        for name, file in helpers.items():
            self._log.read[file] = digest_of(file)
            if name not in sys.modules:  # a function imports it later, and it too must be read again after a change
                _LOADED[name] = (self, file)
        loaded_here = [name for name, (plugin, _) in _LOADED.items() if plugin is self]
        return [watch(sys.modules[name]) for name in [*helpers, *loaded_here] if name in sys.modules]


_PLUGINS: dict[Path, Plugin] = {}
_LOADED: dict[str, tuple[Plugin, Path]] = {}
"""Each of the user's modules that a plug-in has brought into `sys.modules`, with the plug-in and the module's path."""


def import_plugin(source: Path) -> Plugin:
    """Import a file. While nothing that it uses has changed, it keeps its module and so its classes."""
    if source in _PLUGINS and _PLUGINS[source].is_current():
        return _PLUGINS[source]
    _PLUGINS.pop(source, None)
    current = {plugin for plugin in _PLUGINS.values() if plugin.is_current()}
    for name, (plugin, location) in list(_LOADED.items()):
        folder = plugin.source.parent
        # Python would hand out an edited module again, and another folder's module of the same name.
        if plugin not in current or (folder != source.parent and location.is_relative_to(folder)):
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
        if path is not None or _neighbour(name, self.folder) is None:
            return None
        usual = PathFinder.find_spec(name)
        if usual is None or usual.origin is None or not is_users(Path(usual.origin).absolute()):
            return None
        return PathFinder.find_spec(name, [str(self.folder)])


@contextmanager
def _finding_neighbours(source: Path) -> Iterator[None]:
    """Let imports find the modules beside a file, and leave no bytecode, which could outlast a quick edit."""
    folder = str(source.parent)
    finder = _NeighboursFirst(source.parent)
    sys.path.append(folder)
    sys.meta_path.insert(0, finder)
    importlib.invalidate_caches()
    earlier_setting = sys.dont_write_bytecode
    sys.dont_write_bytecode = True
    try:
        yield
    finally:
        sys.dont_write_bytecode = earlier_setting
        sys.meta_path.remove(finder)
        if folder in sys.path:  # the last such entry, since the file may have added its folder too
            del sys.path[-1 - sys.path[::-1].index(folder)]


def _users_location(module: ModuleType) -> Path | None:
    """The file or the folder of a module, if it is the user's."""
    spec = getattr(module, "__dict__", {}).get("__spec__")  # to ask for the attribute could load a lazy module
    if spec is None:
        return None
    locations = [spec.origin] if spec.has_location else spec.submodule_search_locations
    return next((path for path in map(Path, locations or []) if is_users(path.absolute())), None)


def _imported_modules(source: Path) -> dict[str, Path]:
    """The file of each of the user's modules that `source` imports, directly or through others, by its name.

    They are found in the source. Watching the imports is not enough: a module that Python has loaded before is not
    opened again, and one that is imported inside a function is not opened yet.
    """
    found: dict[str, Path] = {}
    waiting = [(source, "")]
    while waiting:
        importer, package = waiting.pop()
        for name in _names_imported(importer, package):
            for module, file in _modules_along(name):
                if module not in found:
                    found[module] = file
                    waiting.append((file, module if file.stem == "__init__" else module.rpartition(".")[0]))
    return found


def _names_imported(file: Path, package: str) -> Iterator[str]:
    """Yield the full name of everything that a file imports, which may be a module or a name inside one."""
    depth = len(package.split(".")) if package else 0
    with suppress(SyntaxError, ValueError, OSError):  # the file is compiled, or its own import will fail
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and node.level <= depth:
                base = resolve_name("." * node.level + (node.module or ""), package)
                yield from (f"{base}.{alias.name}" for alias in node.names)


def _modules_along(name: str) -> Iterator[tuple[str, Path]]:
    """Yield the user's modules among `a`, `a.b` and `a.b.c`, without importing any."""
    module, *inner = name.split(".")
    with suppress(ImportError, ValueError):
        spec = find_spec(module)
        while spec is not None:
            if spec.has_location and spec.origin is not None:
                file = Path(spec.origin).absolute()
                if not is_users(file):
                    return
                if file.is_file():  # and not a member of a zip archive
                    yield module, file
            if not (inner and spec.submodule_search_locations):
                return
            child = inner.pop(0)
            module += f".{child}"
            spec = PathFinder.find_spec(child, list(spec.submodule_search_locations))
