"""What the tasks that read the user's files share."""

from functools import cached_property
from pathlib import Path
from typing import ClassVar

from lengthgen.data.cache import Record, damaged_file
from lengthgen.errors import InputError
from lengthgen.tasks.base import DataSource, Size
from lengthgen.tasks.symbolic import BOUNDARY, Task

ARROW = 1
"""The token that asks for an answer, in a `CharacterTask`."""


class FileSource(DataSource):
    """A task on the user's files, whose contents are kept in the study's cache.

    Subclasses open the cache on first use, so that a model loads without its data.
    """

    _data_name: ClassVar[str]
    """What errors call the user's data."""

    def prepare(self, origin: Path, cache: Path) -> Record:
        self.repairs = []
        self.reopen(self._store(origin, cache, self.repairs), origin, cache)
        return self.record

    def reopen(self, record: Record, origin: Path, cache: Path) -> None:
        self.record = record
        self._origin = origin
        self._cache = cache

    @classmethod
    def describe_change(cls, before: Record, now: Record) -> str:
        return f"a {cls._changed_input(before, now)} that has changed since"

    @classmethod
    def _changed_input(cls, before: Record, now: Record) -> str:
        """Name the input that makes two records differ."""
        return cls._data_name

    def _store(self, origin: Path, cache: Path, repairs: list[str]) -> Record:
        """Read the user's files into the cache, unless they are there, and return their record."""
        raise NotImplementedError

    def _intact_folder(self) -> Path:
        """The data's folder in the cache. A missing or damaged folder is made again, with the same contents."""
        folder = self._cache / self.record["digest"]
        damaged = damaged_file(self._cache, self.record)
        if damaged is None:
            return folder
        cause = f"{damaged} is damaged, and " if folder.exists() else ""
        try:
            found = self._store(self._origin, self._cache, [])
        except InputError as error:
            raise InputError(f"{cause}the {self._data_name} cannot be read: {error}") from None
        if found["digest"] != self.record["digest"]:
            changed = self._changed_input(self.record, found)
            raise InputError(f"{cause}the {changed} has changed since this model was trained")
        return folder


class CharacterTask(FileSource, Task):
    """A task with one token for each character in the user's files."""

    def reopen(self, record: Record, origin: Path, cache: Path) -> None:
        super().reopen(record, origin, cache)
        self.symbols = record["symbols"]

    @cached_property
    def names(self) -> list[str]:
        """The boundary, the arrow, and every character. A sign gets another name if it is a character too."""
        boundary = "<s>" if BOUNDARY in self.symbols else BOUNDARY
        arrow = "<sep>" if "→" in self.symbols else "→"
        return [boundary, arrow, *self.symbols]

    def cells(self, size: Size) -> int:
        return self.footprint(size).tokens
