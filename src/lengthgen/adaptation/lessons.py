"""Writes the inputs on which a model is adapted. Most are stand-ins, with lines to recall from far back.

first | sample | lines | sample | lines | sample ... sample | recent text | question answer | question answer ...
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.random import Generator

from lengthgen.adaptation.chats import Chat
from lengthgen.adaptation.records import draw_records
from lengthgen.probe.quizzes.quiz import PromptWriter
from lengthgen.standins.layout import Kept, Layout, Sampling, lay_out

MOST_TOKENS = 512
_CHATS_AT_ONCE = 3
"""Together they are about as long as one other lesson."""
_LONGEST = 0.8
"""The share of stand-ins that are for the target length. The others' lengths are even on a log scale."""
_RECENT = 0.14
_LINES = 0.36
_QUESTIONS = 0.26
"""These three are shares of a lesson's tokens. With fewer lines, a model finds them but tells them apart badly."""
_MOST_RECORDS = 24
_MOST_GROUPS = 8
_NEAR_STRETCHES = 6


class Lesson(NamedTuple):
    """One input, with the slots of the tokens that are scored."""

    tokens: np.ndarray
    layout: Layout
    imitated: np.ndarray
    """Tokens that the model should predict as its source does."""
    recalled: np.ndarray
    """Tokens that stand earlier in the input too, so that the right one is known."""
    source_length: int
    """The source reads the tokens as an input that is no longer than this."""

    @property
    def scored(self) -> np.ndarray:
        return np.concatenate([self.imitated, self.recalled])


class LessonMix(NamedTuple):
    """How often a step reads each kind of lesson."""

    chats: float
    """The share of an instruct model's steps."""
    plain: float
    """The share of the others that read text alone, within the trained length. Half of those have gaps."""


class _Part(NamedTuple):
    """A stretch that is kept whole: `text` tokens of running text, and then `tokens`."""

    text: int
    tokens: Sequence[int] = ()
    imitated: int = 0
    """How many of its last tokens are to be predicted as the source does."""
    recalled: int = 0
    """How many of its last tokens are an answer. No other part sees an answer's part, so no question helps another."""

    @property
    def size(self) -> int:
        return self.text + len(self.tokens)


@dataclass
class LessonWriter:
    """Draws lessons of at most `size` tokens, for inputs of up to `length`."""

    writer: PromptWriter
    plain: PromptWriter
    """The same without a chat template."""
    text: np.ndarray
    words: list[str]
    chats: list[Chat]
    size: int
    trained: int
    length: int

    def write(self, rng: Generator, mix: LessonMix) -> list[Lesson]:
        """Draw one lesson, or a few short chats."""
        if self.chats and rng.random() < mix.chats:
            return [self._chat(self.chats[pick], rng) for pick in rng.integers(len(self.chats), size=_CHATS_AT_ONCE)]
        kind = rng.random()
        if kind < mix.plain / 2:
            return [self._sampled_text(rng)]
        if kind < mix.plain:
            return [self.plain_text(rng)]
        return [self.recall(rng)]

    def plain_text(self, rng: Generator) -> Lesson:
        first = self._first(self.plain)
        size = self.size * 3 // 4
        return self._lesson(first, [], [_Part(size - first.size, imitated=size - first.size)], size, rng)

    def _sampled_text(self, rng: Generator) -> Lesson:
        recent = self.size // 2
        shortest = min(1.5 * self.size, self.trained)
        length = _log_uniform(shortest, self.trained, rng)
        return self._lesson(self._first(self.plain), [], [_Part(recent, imitated=recent * 7 // 8)], length, rng)

    def _chat(self, chat: Chat, rng: Generator) -> Lesson:
        """The chat as it was held, or with other text between the user's text and request."""
        first = _Part(0, self.writer.frame.head + chat.text)
        end = _Part(0, chat.request + chat.reply, imitated=len(chat.request) + len(chat.reply))
        spare = self.size - first.size - end.size
        if not chat.text or rng.random() < 0.25 or spare < 8 * _NEAR_STRETCHES:
            return self._lesson(first, [], [end], first.size + end.size, rng)
        lesson = self._lesson(first, [], [_Part(spare // 4), end], self._length(rng), rng)
        return lesson._replace(source_length=self.size)  # a source may not find the text over its trained length

    def recall(self, rng: Generator) -> Lesson:
        writer = self.writer if rng.random() < 0.75 else self.plain
        first = self._first(writer)
        room = self.size - first.size
        records = draw_records(self.words, _MOST_RECORDS, rng)
        lines = [_Part(0, writer.encode(f"\n{each.line}\n")) for each in records]
        lines = _fitting(lines, _LINES * room)
        groups = np.array_split(np.arange(len(lines)), rng.integers(3, _MOST_GROUPS + 1))
        far = []
        for group in filter(len, groups):
            tokens = [token for number in group for token in lines[number].tokens]
            far.append(_Part(self._lead_in, tokens))
        questions = []
        for number in rng.permutation(len(lines)):
            question = records[number].question
            asking = writer if rng.random() < 0.6 else self.plain  # a turn of a chat takes many tokens
            answer = writer.encode(f" {question.references[0]}")
            questions.append(_Part(0, asking.ending(question) + answer, recalled=len(answer)))
        recent = math.ceil(_RECENT * room)
        near = [_Part(recent, imitated=math.ceil(recent * 7 / 8)), *_fitting(questions, _QUESTIONS * room)]
        return self._lesson(first, far, near, self._length(rng), rng)

    @property
    def _lead_in(self) -> int:
        """The text before a line. A line that follows a gap is read less well."""
        return self.size // 128

    def _first(self, writer: PromptWriter) -> _Part:
        return _Part(0, writer.frame.head) if writer.frame.head else _Part(max(self._lead_in, 1))

    def _length(self, rng: Generator) -> int:
        if rng.random() < _LONGEST:
            return self.length
        return _log_uniform(self.size, self.length, rng)

    def _lesson(self, first: _Part, far: list[_Part], near: list[_Part], length: int, rng: Generator) -> Lesson:
        """Put the `far` parts at random places in an input of `length` tokens, and the `near` ones at its end."""
        parts = [first, *far, *near]
        layout = self._lay_out(parts, len(far), length, rng)
        # Each token is from its own place in the text, so that a far one tells as little as it really would.
        offsets = layout.squeezed(len(self.text)).positions
        tokens = self.text[rng.integers(len(self.text) - offsets[-1]) + offsets]
        imitated = []
        recalled = []
        for number, part in enumerate(parts):
            slots = layout.slots_of(number)
            tokens[slots[part.text :]] = part.tokens
            imitated.append(slots[part.size - part.imitated :])
            recalled.append(slots[part.size - part.recalled :])
        return Lesson(tokens, layout, np.concatenate(imitated), np.concatenate(recalled), self.trained)

    def _lay_out(self, parts: list[_Part], far: int, length: int, rng: Generator) -> Layout:
        """The `far` parts after the first lie anywhere, or all near the start, or all in some other range."""
        taken = sum(part.size for part in parts)
        free = length - taken
        ranges = [(0, 1), (0, 1), (0, rng.uniform(0.02, 0.3)), tuple(np.sort(rng.random(2)))]
        low, high = ranges[rng.integers(len(ranges))]
        places = np.sort(free * rng.uniform(low, high, far)).astype(int).tolist()
        gaps = [0, *places, *[free] * (len(parts) - far - 1)]
        kept = []
        before = 0
        for part, gap in zip(parts, gaps, strict=True):
            kept.append(Kept(before + gap, part.size, is_private=part.recalled > 0))
            before += part.size
        spare = self.size - taken
        stretches = min(far + _NEAR_STRETCHES, spare)
        size = spare // max(stretches, 1)
        return lay_out(length, kept, Sampling(stretches, size, parts[far + 1].size, lead=size // 6), rng)


def _log_uniform(low: float, high: float, rng: Generator) -> int:
    return round(math.exp(rng.uniform(math.log(low), math.log(high))))


def _fitting(parts: list[_Part], room: float) -> list[_Part]:
    return parts[: int(np.searchsorted(np.cumsum([part.size for part in parts]), room, "right"))]
