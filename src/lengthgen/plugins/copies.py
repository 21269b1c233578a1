"""Keeps a copy of the user's code in each run, notices when the code changes, and finds it again as it was."""

from collections.abc import Mapping
from itertools import takewhile
from pathlib import Path

from lengthgen.errors import InputError
from lengthgen.plugins.loading import Plugin
from lengthgen.plugins.tracking import digest_matches, digest_of
from lengthgen.store.files import digest, set_aside, write_bytes
from lengthgen.store.run_folder import RunFolder
from lengthgen.store.run_spec import Imports

MOST_COPIED_BYTES = 1 << 24
"""A data file that is larger is checked, and not copied."""
Digests = Mapping[str, str]
"""The digest of each file that a plug-in uses: its neighbours by their relative paths, and others by full paths."""


def copy_code(run: RunFolder, name: str, plugin: Plugin, files: Digests) -> list[Path]:
    """Copy a plug-in and the `files` that it uses into the run. Return the copies that were there, but damaged."""
    tree = _tree(run, name, plugin.digest)
    copies = {_single(run, plugin.digest): (plugin.source, plugin.digest)}
    for file, wanted in files.items():
        if Path(file).is_absolute():
            if file.endswith(".py"):
                copies[_single(run, wanted)] = Path(file), wanted
        elif not any(part.startswith(".") for part in Path(file).parts):  # a hidden file may hold a secret
            copies[tree / Path(name).name] = plugin.source, plugin.digest
            copies[tree / file] = plugin.source.parent / file, wanted
    damaged = []
    for copy, (original, wanted) in copies.items():
        if digest_matches(copy, wanted) or not digest_matches(original, wanted):
            continue
        if original.stat().st_size <= MOST_COPIED_BYTES:
            if copy.exists():
                damaged.append(copy)
                set_aside(copy)
            write_bytes(copy, original.read_bytes())
    return damaged


def find_code(run: RunFolder, origin: Path, name: str, wanted: str, files: Digests) -> Path:
    """The file to import for a plug-in: the original if it and its neighbours are unchanged, or else the run's copy."""
    neighbours = {}
    for file, known in files.items():
        if not Path(file).is_absolute():
            neighbours[file] = known
        elif Path(file).is_file() and not digest_matches(Path(file), known):
            raise InputError(f"{file}, which {name} uses, has changed since training. Put the earlier version back.")

    def first_change(source: Path) -> str | None:
        if not digest_matches(source, wanted):
            return name
        changed = (file for file, known in neighbours.items() if not digest_matches(source.parent / file, known))
        return next(changed, None)

    original = (origin / Path(name).expanduser()).resolve()
    changed = first_change(original)
    if changed is None:
        return original
    copy = _tree(run, name, wanted) / Path(name).name if neighbours else _single(run, wanted)
    if first_change(copy) is not None:
        raise InputError(f"{changed} has changed since training, and the run has no sound copy in {run.code}")
    return copy


def current_imports(plugins: Mapping[str, Plugin], known: Imports) -> Imports:
    """The digest now of each file that the plug-ins have used in this process, or that they are `known` to use."""
    imports = {}
    for name, plugin in plugins.items():
        paths = {file: plugin.source.parent / file for file in known.get(name, {})}
        files = {file: digest_of(path) for file, path in paths.items() if path.is_file()} | plugin.files()
        if files:
            imports[name] = files
    return imports


def changed_import(plugins: Mapping[str, Plugin], known: Imports) -> str | None:
    """Name a file of the plug-ins that is not as `known` records it, in words that follow "was trained with"."""
    for name, plugin in plugins.items():
        change = _changed_file(plugin, known.get(name, {})) or _new_listed_file(plugin, known.get(name, {}))
        if change:
            return f"{change}, which {name} uses"
    return None


def _changed_file(plugin: Plugin, known: Digests) -> str | None:
    now = plugin.files()
    for name, wanted in known.items():
        path = Path(name)
        # A file outside the project may have moved, or another file of its name may have taken its place.
        namesakes = [found for file, found in now.items() if Path(file).name == path.name and file not in known]
        if name in now:
            same = now[name] == wanted
        elif path.is_absolute() and namesakes:
            same = wanted in namesakes
        elif path.is_absolute() and not path.exists():
            same = True  # the plug-in will fail by itself if it still needs the file
        else:
            same = digest_matches(plugin.source.parent / path, wanted)
        if not same:
            return f"an earlier version of {name}"
    return None


def _new_listed_file(plugin: Plugin, known: Digests) -> str | None:
    """Find a new file in a folder that the plug-in lists, and from which it has read others before."""
    folder = plugin.source.parent
    searched = {parent for name in known for parent in (folder / name).parents}
    for name in sorted(plugin.files().keys() - known.keys()):
        listed = takewhile(plugin.has_listed, (folder / name).parents)
        if not searched.isdisjoint(listed):
            return f"no {name}"
    return None


def _single(run: RunFolder, wanted: str) -> Path:
    return run.code / f"{wanted[:16]}.py"


def _tree(run: RunFolder, name: str, wanted: str) -> Path:
    """The folder in which a plug-in's copy lies among its neighbours, as the original does."""
    return run.code / digest([name, wanted])
