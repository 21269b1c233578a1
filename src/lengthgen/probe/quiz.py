"""A context with the questions about it, and the rule by which an answer is scored."""

import re
import unicodedata
from collections.abc import Callable
from dataclasses import dataclass
from statistics import fmean
from typing import NamedTuple

from lengthgen.data.tokenizers import HFTokenizer
from lengthgen.probe.chat import Frame

OWN = "questions"
"""The task of the user's own questions."""
_NUMBER = re.compile(r"[0-9]{3,}(?=[^0-9])")
"""A whole number, unless it may be that of an item in a list."""
_LETTER = r"[^\W_\u0e00-\u0eff\u3040-\u9fff\uac00-\ud7af]"
"""A digit, or a letter of a script that sets its words apart."""
_THOUSANDS = re.compile(r"(?<=[0-9]),(?=[0-9]{3}(?![0-9]))")
_YES_OR_NO = re.compile(r"\b(?:yes|no|true|false)\b")


@dataclass(frozen=True)
class Question:
    """What is asked, and the references that a right answer holds."""

    task: str
    label: str
    """Names the question at every length."""
    text: str
    lead: str
    """The start of the answer, which the model is given."""
    references: tuple[str, ...]
    spare: int
    """The tokens that an answer may take beyond those of the references."""

    def score(self, output: str) -> float:
        """The share of the references in an answer. Of a user's, which are alternatives, one is enough."""
        found = [_holds(output, reference, self.task != OWN) for reference in self.references]
        return float(any(found)) if self.task == OWN else fmean(found)

    def is_answered(self, output: str) -> bool:
        """Whether decoding can stop. A model gets no credit for listing more numbers than were asked for."""
        if self.task != OWN and self.references[0].isdigit():
            return len(_NUMBER.findall(output)) >= len(self.references)
        return self.score(output) == self.score(output + "0") == 1  # a word or a number at the very end may yet go on


def _plain(text: str) -> str:
    return " ".join(
        unicodedata.normalize("NFKC", text).casefold().replace("\u2019", "'").replace("\u2212", "-").split()
    )


def _holds(output: str, reference: str, is_code: bool) -> bool:
    """Whether the reference occurs, and not as a part of a longer word or number. Codes may be listed as 1,2."""
    output, reference = (_plain(text) if is_code else _THOUSANDS.sub("", _plain(text)) for text in (output, reference))
    if _YES_OR_NO.fullmatch(reference):  # "Yes, and there is no fee" does not say no
        return _YES_OR_NO.findall(output)[:1] == [reference]
    first, last = (_LETTER if re.match(_LETTER, each) else "(?!)" for each in (reference[0], reference[-1]))
    before = f"(?<!{first})" + "(?<![0-9][.,])(?<! -)" * (reference[0].isdigit() and not is_code)
    after = f"(?!{last})" + "(?![.,][0-9])" * (reference[-1].isdigit() and not is_code)
    return re.search(before + re.escape(reference) + after, f" {output}") is not None


class Quiz(NamedTuple):
    """Some questions, and the context that answers them."""

    name: str
    questions: list[Question]
    context: Callable[[int], list[int] | None]
    """Writes so many tokens, or returns None if its facts do not fit."""
    nested: bool = False
    """Each context is the start of every longer one."""
    depth: int | None = None


@dataclass
class PromptWriter:
    """Turns the parts of a prompt into tokens, inside a model's frame."""

    tokenizer: HFTokenizer
    frame: Frame

    def encode(self, text: str) -> list[int]:
        return self.tokenizer.encode(text)[0].tolist() if text else []

    def ending(self, question: Question) -> list[int]:
        """All that follows the context. A base model gets only the start of the answer, where there is one."""
        if self.frame.is_chat:
            return [*self.encode(f"\n\n{question.text}"), *self.frame.tail, *self.encode(question.lead)]
        return self.encode(f"\n{question.lead}" if question.lead else f"\n\nQuestion: {question.text}\nAnswer:")

    def budget(self, question: Question) -> int:
        """The most tokens of an answer. In a chat, several items may come as a numbered list of whole lines."""
        sizes = [len(self.encode(f", {reference}")) for reference in question.references]
        if question.task == OWN:
            return max(sizes) + question.spare
        return sum(sizes) + question.spare * (2 if self.frame.is_chat and len(sizes) > 1 else 1)

    def room(self, questions: list[Question], length: int) -> int:
        """The tokens of context that leave room within `length` for any of the questions and its answer."""
        return length - len(self.frame.head) - max(len(self.ending(each)) + self.budget(each) for each in questions)
