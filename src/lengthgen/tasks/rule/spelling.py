"""Converts between a prompt and its fields, and between an answer and the way that a model writes it."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

Fields = tuple[str, ...]


@dataclass(frozen=True)
class Cutter:
    """Cuts a text into pieces at some characters, each of which is a piece too."""

    marks: str
    trims: bool
    """Whether white space around a piece means nothing."""
    at_spaces: bool = False
    prefix: str = ""
    suffix: str = ""
    """Each is a piece of its own, although it is made of a field's characters."""

    def cut(self, text: str) -> list[str]:
        if not (self.prefix or self.suffix):
            return self._at_marks(text)
        text = text.strip() if self.trims else text
        start = len(self.prefix)
        end = max(len(text) - len(self.suffix), start)
        return [text[:start], *self._at_marks(text[start:end]), text[end:]]

    def _at_marks(self, text: str) -> list[str]:
        pieces = re.split(f"([{re.escape(self.marks)}])", text) if self.marks else [text]
        if self.at_spaces:
            return [word for piece in pieces for word in piece.split() or [""]]
        return [piece.strip() for piece in pieces] if self.trims else pieces


@dataclass(frozen=True)
class Template:
    """The form that all prompts share."""

    cutter: Cutter
    pieces: tuple[str | None, ...]
    """The text of each piece, or None for a field, which is a piece that varies."""
    between: tuple[str, ...]
    """What stands before, between and after the fields in one prompt of the user's."""

    def read(self, prompt: str) -> Fields | None:
        """The fields of a prompt, or None if it has another form."""
        found = self.cutter.cut(prompt)
        if len(found) != len(self.pieces):
            return None
        fields = []
        for piece, fixed in zip(found, self.pieces, strict=True):
            if fixed is None:
                fields.append(piece)
            elif piece != fixed:
                return None
        return tuple(fields)

    def spell(self, fields: Sequence[str]) -> str:
        return "".join(text + field for text, field in zip(self.between, [*fields, ""], strict=True))


@dataclass(frozen=True)
class AnswerForm:
    """How a model writes an answer, so that each character lies beside those that decide it."""

    prefix: str = ""
    suffix: str = ""
    """What every answer starts and ends with. A model writes neither."""
    backwards: bool = False
    pad: str = ""
    """The character that fills a short answer up, if any."""
    pads_right: bool = False
    extra: int = 0
    """An answer is filled up to the prompt's length and this many more."""
    keeps_one: bool = True
    """Whether an answer of padding alone stands for one such character, as 000 does for 0."""

    def write(self, answer: str, length: int) -> str:
        text = answer.removeprefix(self.prefix).removesuffix(self.suffix)
        if self.pad:
            width = length + self.extra
            text = text.ljust(width, self.pad) if self.pads_right else text.rjust(width, self.pad)
        return text[::-1] if self.backwards else text

    def read(self, written: str) -> str:
        text = written[::-1] if self.backwards else written
        if self.pad:
            text = text.rstrip(self.pad) if self.pads_right else text.lstrip(self.pad)
        if not text and self.keeps_one:
            text = self.pad
        return self.prefix + text + self.suffix
