"""Quizzes that hide numbers, the needles, in real text and ask for them at the end."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from lengthgen.errors import InputError
from lengthgen.probe.quizzes.quiz import PromptWriter, shared_length
from lengthgen.probe.quizzes.whole_text import WholeText
from lengthgen.streams import Stream

PASS_KEY_TASKS = {"passkey": "a pass key", "multikey": "one key among five"}
"""Each task's name in the CSV files, and in a title."""
DEPTHS = (10, 50, 90)
"""Where an asked needle lies, in percent of the text."""
_OTHER_DEPTHS = (30, 70)
_REQUEST = "\n\nRepeat the keys."
_DECOYS = {"red": 97315, "blue": 95862, "green": 99048, "black": 96570, "white": 98723}
"""Each key's number in the control. The real numbers lie below these."""


@dataclass(frozen=True)
class Needle:
    """A named number, hidden at a depth in percent of the text."""

    name: str
    value: int
    depth: int

    @property
    def question(self) -> str:
        return f"\nThe {self.name} key is number"

    @property
    def answer(self) -> str:
        return f"{self.question} {self.value}"


@dataclass(frozen=True)
class PassKeyQuiz:
    """The needles that a prompt hides, and the needles that it asks for.

    Its answers are not decoded but written into the prompt, so that each gets a log-probability. The same quiz
    `without_needles` shows how much of that the needle gave.
    """

    task: str
    trial: int
    hidden: tuple[Needle, ...]
    asked: tuple[Needle, ...]

    def without_needles(self) -> Self:
        if len(self.hidden) == 1:
            return replace(self, hidden=())  # so all depths share one control
        # Several needles keep their places and get other numbers, since any one shows what the answers look like.
        return replace(self, hidden=tuple(replace(needle, value=_DECOYS[needle.name]) for needle in self.hidden))

    def fixed_tokens(self, writer: PromptWriter) -> int:
        """The number of tokens in the prompt that are not filler."""
        ending, _ = self._ending(writer)
        return len(writer.frame.head) + sum(map(len, self._lines(writer).values())) + len(ending)

    def write(self, writer: PromptWriter, filler: np.ndarray, size: int) -> tuple[np.ndarray, list[slice]]:
        """Write up to `size` tokens with every needle whole, and say where each answer lies, counted from the end."""
        room = size - self.fixed_tokens(writer)
        if room < 0:
            raise InputError(f"the needles and questions alone take {size - room} tokens")
        if writer.whole is None:
            ending, answers = self._ending(writer)
            return np.array(writer.frame.head + self._hide(writer, filler, room) + ending), answers
        while True:  # the whole text may take a few tokens more than its parts
            words = writer.text_of(self._hide(writer, filler, room)) + (_REQUEST if writer.frame.is_chat else "")
            tokens, answers = self._answered(writer.whole, words)
            if len(tokens) <= size or room == 0:
                return np.array(tokens), answers
            room = max(room - (len(tokens) - size), 0)

    def _answered(self, whole: WholeText, words: str) -> tuple[list[int], list[slice]]:
        """The tokens of a user's words with all answers after them, and where each answer lies."""
        reply = ""
        spans = []
        for needle in self.asked:
            question = whole.tokens(words, reply + needle.question)
            reply += needle.answer
            tokens = whole.tokens(words, reply)
            spans.append((shared_length([question, tokens]), len(tokens)))
        return tokens, _from_end(spans, len(tokens))

    def _hide(self, writer: PromptWriter, filler: np.ndarray, room: int) -> list[int]:
        text = filler[:room].tolist()
        for depth, line in sorted(self._lines(writer).items(), reverse=True):
            at = room * depth // 100
            text[at:at] = line
        return text

    def _lines(self, writer: PromptWriter) -> dict[int, list[int]]:
        return {needle.depth: writer.encode(f"{needle.answer}. Remember it.\n") for needle in self.hidden}

    def _ending(self, writer: PromptWriter) -> tuple[list[int], list[slice]]:
        """The questions with their answers, and where each answer lies. In a chat they are the model's turn."""
        ending = [*writer.encode(_REQUEST), *writer.frame.tail] if writer.frame.is_chat else []
        spans = []
        for needle in self.asked:
            question = writer.encode(needle.question)
            whole = writer.encode(needle.answer)
            # The question's last token may merge with the number, and then counts as a part of the answer.
            shared = shared_length([question, whole])
            spans.append((len(ending) + shared, len(ending) + len(whole)))
            ending += whole
        return ending, _from_end(spans, len(ending))


def _from_end(spans: list[tuple[int, int]], length: int) -> list[slice]:
    return [slice(start - length, end - length or None) for start, end in spans]


def pass_key_quizzes(task: str, trial: int) -> list[PassKeyQuiz]:
    """The quizzes of one trial.

    `passkey` hides one needle. `multikey` hides five and asks for three, in an order that turns with the trial.
    """
    rng = Stream.NEEDLES.generator(trial)
    values = (rng.choice(85_000, len(_DECOYS) + 1, replace=False) + 10_000).tolist()
    if task == "passkey":
        needles = [Needle("pass", values[-1], depth) for depth in DEPTHS]
        return [PassKeyQuiz(task, trial, (needle,), (needle,)) for needle in needles]
    names = rng.permutation(list(_DECOYS)).tolist()
    hidden = tuple(map(Needle, names, values, (*DEPTHS, *_OTHER_DEPTHS)))
    asked = tuple(hidden[(place + trial) % len(DEPTHS)] for place in range(len(DEPTHS)))
    return [PassKeyQuiz(task, trial, hidden, asked)]
