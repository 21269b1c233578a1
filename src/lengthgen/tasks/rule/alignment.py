"""Says which characters each character of an answer reads."""

from dataclasses import dataclass
from typing import Final

from lengthgen.tasks.rule.spelling import AnswerForm, Fields

BLANK: Final = "\0"
"""What a tap reads past the end of its text. As a character of an answer, it marks the answer's end."""
ANSWER: Final = -1
"""In place of a field's number: the answer so far."""


@dataclass(frozen=True, order=True)
class Tap:
    """One character that is read for each character of the answer."""

    field: int
    offset: int
    """If the tap moves, its place relative to the character that is being written. Otherwise its place, from 0."""
    from_right: bool = False
    moves: bool = True

    def text(self, fields: Fields, written: str) -> str:
        """The text that the tap reads from, in the order in which places count."""
        if self.field == ANSWER:
            return written
        return fields[self.field][::-1] if self.from_right else fields[self.field]

    def line(self, fields: Fields, written: str, count: int) -> str:
        """What the tap reads for each of the first `count` characters of an answer."""
        text = self.text(fields, written)
        if not self.moves:
            return (text[self.offset : self.offset + 1] or BLANK) * count
        return (BLANK * -self.offset + text[max(self.offset, 0) :]).ljust(count, BLANK)[:count]


@dataclass(frozen=True)
class Alignment:
    """The way to write an answer, and the taps that decide each of its characters. Taps on the answer come first."""

    form: AnswerForm
    taps: tuple[Tap, ...]

    def contexts(self, fields: Fields, written: str) -> list[str]:
        """What the taps read for each character of a written answer, and for its end."""
        lines = [tap.line(fields, written, len(written) + 1) for tap in self.taps]
        return list(map("".join, zip(*lines, strict=True)))
