"""Turns a kind's name, or a user's `file.py:Class`, and its options into a checked choice."""

import hashlib
import inspect
import sys
import traceback
from collections.abc import Mapping
from dataclasses import dataclass, replace
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from types import ModuleType
from typing import Any, Generic, Self, TypeVar

from lengthgen.errors import InputError, describe, shorten, suggest
from lengthgen.spec import Spec, StudySizes

T = TypeVar("T")


@dataclass(frozen=True)
class Choice(Generic[T]):
    """A kind with validated options."""

    kind: str
    cls: type[T]
    config: Spec
    source: Path | None = None
    """The user's file, if the kind is not built in."""

    def build(self, *arguments: Any) -> T:
        factory: Any = self.cls
        return factory(self.config, *arguments)

    def fill(self, extent: StudySizes) -> Self:
        return replace(self, config=self.config.fill(extent))

    def dump(self) -> dict[str, Any]:
        return {"kind": self.kind, **self.config.model_dump(mode="json")}


class Registry(Generic[T]):
    """Holds the kinds of one family, such as the encodings. Each class carries its options as a nested `Config`."""

    def __init__(self, kinds: Mapping[str, type[T]], user_base: type | None = None) -> None:
        self.kinds = dict(kinds)
        self.user_base = user_base

    def choose(self, value: Any, folder: Path = Path(), files: Mapping[str, Path] | None = None) -> Choice[T]:
        """Read a bare kind or a table with `kind`. A user's file is taken from `files`, or from `folder`."""
        options = as_table(value)
        kind = options.pop("kind", None)
        if not isinstance(kind, str):
            raise InputError(f'needs a kind, such as kind = "{next(iter(self.kinds))}"')
        source = None
        if kind in self.kinds:
            cls: Any = self.kinds[kind]
        elif self.user_base is not None and (file := user_file(kind)):
            source = ((files or {}).get(file) or folder / Path(file).expanduser()).resolve()
            cls = _import_class(source, kind.rpartition(":")[2], self.user_base)
        elif self.user_base is not None and kind.lower().endswith(".py"):
            raise InputError(f'name the class too, as in "{kind}:MyClass"')
        else:
            hint = suggest(kind, self.kinds)
            raise InputError(f'unknown kind "{shorten(kind)}". {hint} `lengthgen list` shows them all.')
        return Choice(kind, cls, cls.Config.read(options), source)


def as_table(value: Any) -> dict[str, Any]:
    """Copy a table, or turn a bare kind into one."""
    if isinstance(value, str):
        return {"kind": value}
    if isinstance(value, dict):
        return dict(value)
    raise InputError(f"expected a kind's name or a table with `kind`, not {shorten(repr(value))}")


def user_file(kind: str) -> str | None:
    """The file part of `file.py:Class`."""
    file = kind.rpartition(":")[0]
    return file if file.lower().endswith(".py") else None


def digest_of(source: Path) -> str:
    return hashlib.sha256(source.read_bytes().replace(b"\r\n", b"\n")).hexdigest()


def _import_class(source: Path, name: str, base: type) -> type:
    if not source.is_file():
        raise InputError(f"{source} does not exist. In a study file, paths are relative to that file.")
    module = _import_file(source)
    fitting = [
        key
        for key, value in vars(module).items()
        if inspect.isclass(value) and issubclass(value, base) and value is not base
    ]
    if name not in fitting:
        if hasattr(module, name):
            raise InputError(f"{name} in {source.name} must be a subclass of lengthgen.{base.__name__}")
        raise InputError(f'{source.name} has no class "{name}". {suggest(name, fitting)}')
    cls = getattr(module, name)
    if not (inspect.isclass(cls.Config) and issubclass(cls.Config, Spec)):
        raise InputError(f"{name}.Config in {source.name} must be a subclass of lengthgen.Spec")
    return cls


def _import_file(source: Path) -> ModuleType:
    # Named by content, so an edited file is read again and an unchanged one keeps its classes.
    name = f"lengthgen_user_{digest_of(source)[:16]}"
    if name in sys.modules:
        return sys.modules[name]
    spec = spec_from_file_location(name, source.with_suffix(".py"))
    assert spec is not None
    module = sys.modules[name] = module_from_spec(spec)
    sys.path.append(str(source.parent))  # for the file's imports of its neighbours
    try:
        # Not the import system's loader: its bytecode cache misses edits made within a second.
        exec(compile(source.read_bytes(), str(source), "exec"), vars(module))
    except Exception as error:
        del sys.modules[name]
        lines = [f.lineno for f in traceback.extract_tb(error.__traceback__) if f.filename == str(source)]
        place = f", line {lines[-1]}" if lines else ""
        raise InputError(f"{source.name}{place} failed to import: {describe(error)}") from error
    finally:
        sys.path.pop()
    return module
