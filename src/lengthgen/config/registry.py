"""Turns a kind's name, or a user's `file.py:Class`, and its options into a checked choice."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Generic, Self, TypeVar

from lengthgen.config.spec import Spec, StudySizes
from lengthgen.errors import InputError, shorten, suggest
from lengthgen.plugins.loading import Plugin, import_plugin

T = TypeVar("T")
_BUILT_IN: dict[type, str] = {}
_OWN_PREFIX = __name__[: -len("config.registry")]
"""How the names of our modules begin. That is not "lengthgen." in the copy that an exported folder has."""


@dataclass(frozen=True)
class Choice(Generic[T]):
    """A kind with validated options."""

    kind: str
    cls: type[T]
    config: Spec
    plugin: Plugin | None = None
    """The user's file, if the kind is not built in."""
    parts: Mapping[str, "Choice[T]"] = field(default_factory=dict)
    """The choices that the options name, for a kind such as a mixture that is made of others."""

    def build(self, *arguments: Any) -> T:
        factory: Any = self.cls
        if self.parts:
            return factory(self.config, {name: part.build(*arguments) for name, part in self.parts.items()})
        return factory(self.config, *arguments)

    def fill(self, sizes: StudySizes) -> Self:
        return replace(self, config=self.config.fill(sizes))

    def dump(self) -> dict[str, Any]:
        return {"kind": self.kind, **self.config.model_dump(mode="json")}


class Registry(Generic[T]):
    """Holds the kinds of one family, such as the encodings. Each class carries its options as a nested `Config`."""

    def __init__(self, kinds: Mapping[str, type[T]], user_base: type | None = None) -> None:
        self.kinds = dict(kinds)
        self.user_base = user_base
        """The class that a user's own must extend. None if the family takes only built-in kinds."""
        _BUILT_IN.update({cls: kind for kind, cls in kinds.items()})

    def choose(self, value: Any, folder: Path = Path(), files: Mapping[str, Path] | None = None) -> Choice[T]:
        """Read a bare kind or a table with `kind`. A user's file is taken from `files`, or from `folder`."""
        options = as_table(value)
        kind = options.pop("kind", None)
        cls, plugin = self._find(kind, folder, files)
        config = self.read_options(cls, options)
        parts = {}
        if plugin is None and hasattr(cls, "choose_parts"):
            parts = cls.choose_parts(config, lambda part: self.choose(part, folder, files))
        return Choice(kind, cls, config, plugin, parts)

    def read_options(self, cls: Any, options: dict[str, Any]) -> Spec:
        return cls.Config.read(options)

    def fields(self, value: Any, folder: Path = Path(), files: Mapping[str, Path] | None = None) -> set[str]:
        """The names of the options that `choose` would take."""
        cls, _ = self._find(as_table(value).get("kind"), folder, files)
        return set(cls.Config.model_fields)

    def _find(self, kind: Any, folder: Path, files: Mapping[str, Path] | None) -> tuple[Any, Plugin | None]:
        """The class of a kind, with the plug-in that holds the class if it is a user's."""
        if not isinstance(kind, str):
            raise InputError(f'needs a kind, such as kind = "{next(iter(self.kinds), "mine.py:MyClass")}"')
        if kind in self.kinds:
            return self.kinds[kind], None
        if self.user_base is not None and user_file(kind):
            plugin = import_named(kind, folder, files)
            return _find_class(plugin, kind.rpartition(":")[2], self.user_base), plugin
        if self.user_base is not None and kind.lower().endswith(".py"):
            raise InputError(f'name the class too, as in "{kind}:MyClass"')
        if not self.kinds:
            raise InputError(f'expected a class of your own, as in "mine.py:MyClass", not "{shorten(kind)}"')
        hint = suggest(kind, self.kinds)
        raise InputError(f'unknown kind "{shorten(kind)}". {hint} `lengthgen list` shows them all.')

    def choose_with(self, kind: Any, options: dict[str, Any]) -> Choice[T]:
        """As `choose`, for a call from Python: the options are apart, and the kind may be a class."""
        if isinstance(kind, type) and self.user_base is not None and issubclass(kind, self.user_base):
            cls: Any = kind
            return Choice(kind.__name__, cls, cls.Config.read(options))
        return self.choose(as_table(kind) | options)


def built_in_kind(instance: object) -> str | None:
    """The kind of an instance of a built-in class. None for a user's class, even if it extends a built-in class."""
    return _BUILT_IN.get(type(instance))


def is_ours(definition: Any) -> bool:
    """Whether lengthgen defines a class or a function. Unlike `built_in_kind`, this counts those that have no kind."""
    return bool(definition.__module__.startswith(_OWN_PREFIX))


def public_name(base: type) -> str:
    """The name by which a user imports a base class."""
    package = "lengthgen" if is_ours(base) else base.__module__.rpartition(".")[0]
    return f"{package}.{base.__name__}"


def as_table(value: Any) -> dict[str, Any]:
    """Copy a table, or turn a bare kind into one."""
    if isinstance(value, str):
        return {"kind": value}
    if isinstance(value, dict):
        return dict(value)
    raise InputError(f"expected a kind's name or a table with `kind`, not {shorten(repr(value))}")


def user_file(kind: str) -> str | None:
    """The file part of `file.py:Class`. None if the kind has another form."""
    file = kind.rpartition(":")[0]
    return file if file.lower().endswith(".py") else None


def import_named(kind: str, folder: Path = Path(), files: Mapping[str, Path] | None = None) -> Plugin:
    """Import the file of `file.py:Class`."""
    file = kind.rpartition(":")[0]
    source = ((files or {}).get(file) or folder / Path(file).expanduser()).resolve()
    if not source.is_file():
        raise InputError(f"{source} does not exist. In a study file, paths are relative to that file.")
    return import_plugin(source)


def _find_class(plugin: Plugin, name: str, base: type) -> type:
    source = plugin.source
    names = vars(plugin.module)
    fitting = [key for key, cls in names.items() if isinstance(cls, type) and issubclass(cls, base) and cls is not base]
    if name not in names:
        raise InputError(f'{source.name} has no class "{name}". {suggest(name, fitting)}')
    if name not in fitting:
        raise InputError(f"{name} in {source.name} must be a subclass of {public_name(base)}")
    cls = names[name]
    if is_ours(base) and not (isinstance(cls.Config, type) and issubclass(cls.Config, Spec)):
        raise InputError(f"{name}.Config in {source.name} must be a subclass of lengthgen.Spec")
    return cls
