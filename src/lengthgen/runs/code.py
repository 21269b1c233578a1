"""Keeps a copy of the user's code in each run, and finds the code again as it was when the run was trained."""

from collections.abc import Iterator, Mapping
from itertools import takewhile
from pathlib import Path

from lengthgen.errors import InputError
from lengthgen.plugins import Plugin, digest_matches, digest_of
from lengthgen.store.files import digest, write_bytes
from lengthgen.store.run_folder import RunFolder
from lengthgen.store.study_records import Imports

MOST_COPIED_BYTES = 1 << 24
"""A data file that is larger is checked, and not copied."""


def copy_code(run: RunFolder, name: str, plugin: Plugin, files: Mapping[str, str]) -> Iterator[Path]:
    """Copy a plug-in and the `files` that it uses into the run, and yield each copy that was there but damaged."""
    source, tree = plugin.source, _tree(run, name, plugin.digest)
    copies = {_flat(run, plugin.digest): (source, plugin.digest)}
    for file, wanted in files.items():
        if Path(file).is_absolute():
            copies |= {_flat(run, wanted): (Path(file), wanted)} if file.endswith(".py") else {}
        elif not any(part.startswith(".") for part in Path(file).parts):  # a hidden file may hold a secret
            copies |= {tree / Path(name).name: (source, plugin.digest), tree / file: (source.parent / file, wanted)}
    for copy, (original, wanted) in copies.items():
        if (
            not digest_matches(copy, wanted)
            and digest_matches(original, wanted)
            and original.stat().st_size <= MOST_COPIED_BYTES
        ):
            yield from [copy] * copy.exists()
            write_bytes(copy, original.read_bytes())


def find_code(run: RunFolder, origin: Path, name: str, wanted: str, files: Mapping[str, str]) -> Path:
    """The file to import for a plug-in: the original if it and its neighbours are unchanged, or else the run's copy."""
    original = (origin / Path(name).expanduser()).resolve()
    neighbours = {file: known for file, known in files.items() if not Path(file).is_absolute()}
    for file in (Path(file) for file in files.keys() - neighbours.keys()):
        if file.is_file() and not digest_matches(file, files[file.as_posix()]):
            raise InputError(f"{file}, which {name} uses, has changed since training. Put the earlier version back.")

    def first_change(source: Path) -> str | None:
        changed = (file for file, known in neighbours.items() if not digest_matches(source.parent / file, known))
        return next(changed, None) if digest_matches(source, wanted) else name

    if (changed := first_change(original)) is None:
        return original
    copy = _tree(run, name, wanted) / Path(name).name if neighbours else _flat(run, wanted)
    if first_change(copy) is not None:
        raise InputError(f"{changed} has changed since training, and the run has no sound copy in {run.code}")
    return copy


def current_imports(plugins: Mapping[str, Plugin], known: Imports) -> Imports:
    """The digest now of each file that the plug-ins have used in this process, or that they are `known` to use."""
    imports = {}
    for name, plugin in plugins.items():
        earlier = {file: plugin.source.parent / file for file in known.get(name, {})}
        if files := {file: digest_of(path) for file, path in earlier.items() if path.is_file()} | plugin.files():
            imports[name] = files
    return imports


def changed_import(plugin: Plugin, known: Mapping[str, str]) -> str | None:
    """Name a file that the plug-in used when `known` was recorded, and that is now another. Or a new one it lists."""
    folder, now = plugin.source.parent, plugin.files()
    for name, wanted in known.items():
        # It may have moved with the project, or a file of its name elsewhere may have taken its place.
        namesakes = [found for file, found in now.items() if Path(file).name == Path(name).name and file not in known]
        if name in now:
            same = now[name] == wanted
        elif namesakes and Path(name).is_absolute():
            same = wanted in namesakes
        else:
            same = digest_matches(folder / name, wanted) or (Path(name).is_absolute() and not Path(name).exists())
        if not same:
            return f"an earlier version of {name}"
    searched = {parent for name in known for parent in (folder / name).parents}
    for name in sorted(now.keys() - known.keys()):
        if any(parent in searched for parent in takewhile(plugin.has_listed, (folder / name).parents)):
            return f"no {name}"
    return None


def _flat(run: RunFolder, wanted: str) -> Path:
    return run.code / f"{wanted[:16]}.py"


def _tree(run: RunFolder, name: str, wanted: str) -> Path:
    """The folder in which a plug-in's copy lies among its neighbours, as the original does."""
    return run.code / digest([name, wanted])
