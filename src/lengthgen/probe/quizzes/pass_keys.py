"""Quizzes that hide numbers, the needles, in real text and ask for them at the end."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from lengthgen.errors import InputError
from lengthgen.probe.quizzes.quiz import PromptWriter
from lengthgen.streams import Stream

PASS_KEY_TASKS = {"passkey": "a pass key", "multikey": "one key among five"}
"""Each task's name in the CSV files, and in a title."""
DEPTHS = (10, 50, 90)
"""Where an asked needle lies, in percent of the text."""
_OTHER_DEPTHS = (30, 70)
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
        """Write exactly `size` tokens with every needle whole, and say where each answer lies, counted from the end."""
        room = size - self.fixed_tokens(writer)
        if room < 0:
            raise InputError(f"the needles and questions alone take {size - room} tokens")
        text = filler[:room].tolist()
        for depth, line in sorted(self._lines(writer).items(), reverse=True):
            at = room * depth // 100
            text[at:at] = line
        ending, answers = self._ending(writer)
        return np.array(writer.frame.head + text + ending), answers

    def _lines(self, writer: PromptWriter) -> dict[int, list[int]]:
        return {needle.depth: writer.encode(f"{needle.answer}. Remember it.\n") for needle in self.hidden}

    def _ending(self, writer: PromptWriter) -> tuple[list[int], list[slice]]:
        """The questions with their answers, and where each answer lies. In a chat they are the model's turn."""
        ending = [*writer.encode("\n\nRepeat the keys."), *writer.frame.tail] if writer.frame.is_chat else []
        spans = []
        for needle in self.asked:
            question = writer.encode(needle.question)
            whole = writer.encode(needle.answer)
            # The question's last token may merge with the number, and then counts as a part of the answer.
            shared = len(question)
            while question[:shared] != whole[:shared]:
                shared -= 1
            spans.append((len(ending) + shared, len(ending) + len(whole)))
            ending += whole
        return ending, [slice(start - len(ending), end - len(ending) or None) for start, end in spans]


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
