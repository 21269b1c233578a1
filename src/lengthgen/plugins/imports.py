"""Finds the user's modules that a file imports, by reading its source.

Watching the imports is not enough: a module that Python has loaded before is not opened again, and one that is imported
inside a function is not opened yet.
"""

import ast
from collections.abc import Iterator
from contextlib import suppress
from importlib.machinery import PathFinder
from importlib.util import find_spec, resolve_name
from pathlib import Path

from lengthgen.plugins.tracking import is_users


def imported_modules(source: Path) -> dict[str, Path]:
    """The file of each of the user's modules that `source` imports, directly or through others, by its name."""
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
