"""A rule that turns prompts into answers, and the file that holds one. The field names are its stored keys."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from lengthgen.data.documents import clean_text
from lengthgen.errors import InputError, shorten
from lengthgen.store.files import FORMAT, read_versioned, write_checked
from lengthgen.store.records import dump_record, load_record
from lengthgen.tasks.rule.alignment import ANSWER, BLANK, Alignment
from lengthgen.tasks.rule.spelling import Fields, Template

Tests = dict[int, list[tuple[str, str]]]
"""The prompts and answers of each test length."""


class Writing(NamedTuple):
    """What a rule writes for a prompt."""

    text: str
    ended: bool
    """If not, the rule has met a context that it leaves open."""


@dataclass(frozen=True)
class Rule:
    """An alignment, with the character that follows each context."""

    template: Template
    alignment: Alignment
    alphabets: tuple[str, ...]
    """The characters of each field."""
    limits: tuple[int | None, ...]
    """The most characters of each field that stays short, and None for each that grows."""
    overhang: int
    """By how many characters a written answer can be longer than its prompt."""
    shown: str
    """Each context that the pairs show, followed by its character."""
    inferred: str
    """The same for the contexts that the pairs imply."""

    @cached_property
    def table(self) -> dict[str, str]:
        return self.entries(self.inferred) | self.entries(self.shown)

    def entries(self, text: str) -> dict[str, str]:
        """The character that follows each context, read from `shown` or `inferred`."""
        size = len(self.alignment.taps)
        return {text[at : at + size]: text[at + size] for at in range(0, len(text), size + 1)}

    def length(self, fields: Fields) -> int:
        """The length of a prompt, which is that of the longest field that grows."""
        return max(len(field) for field, limit in zip(fields, self.limits, strict=True) if limit is None)

    def fields_of(self, prompt: str) -> Fields:
        """Read a typed prompt, and refuse one of a kind that the pairs did not have."""
        text = clean_text(prompt).lstrip("\ufeff").strip("\r\n")
        fields = self.template.read(text)
        if fields is None or not any(fields):
            form = self.template.spell(["…"] * len(self.limits))
            raise InputError(f"expected a prompt of the form {form!r}, as in the pairs, not {shorten(text)!r}")
        for field, alphabet, limit in zip(fields, self.alphabets, self.limits, strict=True):
            unknown = "".join(sorted(set(field) - set(alphabet)))
            if unknown:
                raise InputError(f"{shorten(field)!r} holds {shorten(unknown)!r}, which no pair has in that field")
            if limit is not None and len(field) > limit:
                raise InputError(f"{shorten(field)!r} is too long: the rule covers a length of {limit} in that field")
        return fields

    def write(self, fields: Fields) -> Writing:
        """Follow the rule one character at a time, until the answer ends or a context is unknown."""
        room = self.length(fields) + self.overhang + 1
        answer_offsets = [tap.offset for tap in self.alignment.taps if tap.field == ANSWER]
        lines = [tap.line(fields, "", room) for tap in self.alignment.taps if tap.field != ANSWER]
        start = -min(answer_offsets, default=0)
        written = [BLANK] * start  # what taps read before the answer's first character
        from_prompt = zip(*lines, strict=True) if lines else [()] * room
        for read in from_prompt:
            context = "".join([*(written[offset] for offset in answer_offsets), *read])
            character = self.table.get(context)
            if character is None or character == BLANK:
                return Writing("".join(written[start:]), ended=character == BLANK)
            written.append(character)
        return Writing("".join(written[start:-1]), ended=False)


@dataclass(frozen=True)
class RuleFile:
    """A rule, with the pairs that were kept back to test it."""

    rule: Rule
    tests: Tests
    notes: list[str]
    """Sentences on the rule and on its tests, for the report."""

    @staticmethod
    def read(file: Path) -> "RuleFile":
        return load_record(RuleFile, read_versioned(file), file)

    def write(self, file: Path) -> None:
        write_checked(file, {**dump_record(self), "format": FORMAT})
