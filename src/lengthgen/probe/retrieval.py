"""Prompts that hide numbers in real text and ask for them at the end."""

from dataclasses import dataclass, replace

import numpy as np

from lengthgen.data.tokenizers import HFTokenizer
from lengthgen.errors import InputError
from lengthgen.probe.chat import Frame
from lengthgen.streams import Stream

DEPTHS = (10, 50, 90)
"""Where an asked needle lies, in percent of the text."""
_NO_FRAME = Frame([], [])
_OTHER_DEPTHS = (30, 70)
_DECOYS = {"red": 97315, "blue": 95862, "green": 99048, "black": 96570, "white": 98723}
"""Each key's number in the control. Real ones lie below these."""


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
class RetrievalPrompt:
    """The needles that a prompt hides, and those that it asks for."""

    hidden: tuple[Needle, ...]
    asked: tuple[Needle, ...]

    def wording(self) -> list[object]:
        return [[(needle.answer, needle.depth) for needle in self.hidden], [needle.answer for needle in self.asked]]

    def without_needles(self) -> "RetrievalPrompt":
        """The control for this prompt. A lone needle is left out, so all its depths share one control.

        Several keep their places and get other numbers, since any one of them shows what the answers look like.
        """
        decoys = tuple(replace(needle, value=_DECOYS[needle.name]) for needle in self.hidden if len(self.hidden) > 1)
        return RetrievalPrompt(decoys, tuple(replace(needle, depth=0) for needle in self.asked))


def retrieval_prompts(trial: int) -> dict[str, list[RetrievalPrompt]]:
    """The prompts of one trial, by task.

    `passkey` hides one needle. `multikey` hides five and asks for three, in an order that turns with the trial.
    """
    rng = Stream.NEEDLES.generator(trial)
    values = (rng.choice(85_000, len(_DECOYS) + 1, replace=False) + 10_000).tolist()
    alone = [(Needle("pass", values[-1], depth),) for depth in DEPTHS]
    names = rng.permutation(list(_DECOYS)).tolist()
    several = tuple(map(Needle, names, values, (*DEPTHS, *_OTHER_DEPTHS)))
    asked = tuple(several[(place + trial) % len(DEPTHS)] for place in range(len(DEPTHS)))
    return {"passkey": [RetrievalPrompt(one, one) for one in alone], "multikey": [RetrievalPrompt(several, asked)]}


def write_prompt(
    prompt: RetrievalPrompt, filler: np.ndarray, tokenizer: HFTokenizer, size: int, frame: Frame = _NO_FRAME
) -> tuple[np.ndarray, list[slice]]:
    """Write exactly `size` tokens with every needle whole, and say where each answer lies, counted from the end.

    In a chat, the questions and their answers are the model's turn.
    """

    def encode(text: str) -> list[int]:
        return tokenizer.encode(text)[0].tolist()

    ending = [*encode("\n\nRepeat the keys."), *frame.tail] if frame.is_chat else []
    answers = []
    for needle in prompt.asked:
        question, whole = encode(needle.question), encode(needle.answer)
        shared = next((n for n, (a, b) in enumerate(zip(question, whole, strict=False)) if a != b), len(question))
        answers.append((len(ending) + shared, len(ending) + len(whole)))
        ending += whole
    needles = {needle.depth: encode(f"{needle.answer}. Remember it.\n") for needle in prompt.hidden}
    room = size - len(frame.head) - len(ending) - sum(map(len, needles.values()))
    if room < 0:
        raise InputError(f"the needles and questions alone take {size - room} tokens")
    text = filler[:room].tolist()
    for depth in sorted(needles, reverse=True):
        text[room * depth // 100 : room * depth // 100] = needles[depth]
    return np.array(frame.head + text + ending), [
        slice(start - len(ending), end - len(ending) or None) for start, end in answers
    ]
