"""Makes of a prompt's whole text what the model's own chat template and tokenizer make of it."""

import copy
import re
from datetime import datetime
from typing import Any, NamedTuple, Self

from lengthgen.errors import InputError, describe

_WORDS = "THE USER'S WORDS"
_ANSWER = "THE MODEL'S ANSWER"
_TODAY = datetime(2025, 1, 1)
"""For templates that print the date, so that a prompt is the same on any day."""
_DATE = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
_TAG = re.compile(r"<[^<>]+>")
_OPEN_THOUGHT = re.compile(r"<(think|thinking|thought|reasoning)>\s*$")


class Frame(NamedTuple):
    """The tokens before a user's words, and the tokens between those words and the answer."""

    head: list[int]
    tail: list[int]

    @property
    def is_chat(self) -> bool:
        return bool(self.tail)


def leading_tokens(tokenizer: Any) -> list[int]:
    """The special tokens with which the tokenizer starts every input, such as BOS."""
    plain = tokenizer.encode("a", add_special_tokens=False)
    whole = tokenizer.encode("a", add_special_tokens=True)
    starts = (start for start in range(len(whole)) if whole[start : start + len(plain)] == plain)
    return whole[: next(starts, 0)]


class WholeText:
    """Tokenizes a user's words and the start of an answer as one text, inside the chat template if one is used."""

    def __init__(self, tokenizer: Any, use_template: bool) -> None:
        self._tokenizer = copy.deepcopy(tokenizer)  # the probe sets the original to read special tokens as plain text
        self._leading = leading_tokens(tokenizer)
        self._is_chat = bool(use_template and tokenizer.chat_template)

    def without_template(self) -> Self:
        plain = copy.copy(self)
        plain._is_chat = False
        return plain

    def tokens(self, words: str, answer: str) -> list[int]:
        if not self._is_chat:
            return self._leading + self._encode(words + answer)
        text = self._before_answer(words) + answer
        return self._encode(text.rstrip(" "))  # a space belongs to the token that the model writes next

    def frame(self, *, generation_prompt: bool = False) -> Frame:
        """The tokens around a user's words, up to the answer or else to the end of the template's generation prompt."""
        if not self._is_chat:
            return Frame(self._leading, [])
        try:
            text = self._render(_WORDS) if generation_prompt else self._before_answer(_WORDS)
            head, tail = text.split(_WORDS)
        except Exception as error:
            raise InputError(
                f"the model's chat template cannot hold one plain message ({describe(error)}). Pass --no-template."
            ) from error
        return Frame(self._encode(head), self._encode(tail))

    def _encode(self, text: str) -> list[int]:
        return self._tokenizer.encode(text, add_special_tokens=False)

    def _before_answer(self, words: str) -> str:
        """The text up to where the template puts an answer. Its generation prompt may open a thought instead."""
        prompt = self._render(words)
        answered, found, _ = self._render(words, _ANSWER).rpartition(_ANSWER)
        if not found:
            return _OPEN_THOUGHT.sub(r"\g<0></\1>\n\n", prompt)
        # A thought that is opened and closed is how some templates tell the model not to think.
        has_empty_thought = prompt.startswith(answered) and len(_TAG.findall(prompt[len(answered) :])) == 2
        return prompt if has_empty_thought else answered

    def _render(self, words: str, answer: str | None = None) -> str:
        """Write a chat. A model that can think first is asked not to, since an answer has only a few tokens."""
        turns = [{"role": "user", "content": words}]
        if answer is not None:
            turns.append({"role": "assistant", "content": answer})
        template = _DATE.sub(lambda call: repr(_TODAY.strftime(call[2])), self._tokenizer.get_chat_template())
        return self._tokenizer.apply_chat_template(
            turns, chat_template=template, tokenize=False, add_generation_prompt=answer is None, enable_thinking=False
        )
