"""The tokens that a model expects around a prompt: its chat template, or else only BOS."""

import re
from datetime import datetime
from typing import Any, NamedTuple

from lengthgen.errors import InputError, describe

_MARK = "THE USER'S WORDS"
_TODAY = datetime(2025, 1, 1)
"""For templates that print the date, so that a prompt is the same on any day."""
_DATE = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")


class Frame(NamedTuple):
    """The tokens before a user's words, and the tokens between those words and the answer."""

    head: list[int]
    tail: list[int]

    @property
    def is_chat(self) -> bool:
        return bool(self.tail)


def leading_tokens(tokenizer: Any) -> list[int]:
    """The tokens that start every input: BOS if the tokenizer adds it, and otherwise none."""
    plain = tokenizer.encode("a", add_special_tokens=False)
    whole = tokenizer.encode("a", add_special_tokens=True)
    return whole[:1] if whole[:1] != plain[:1] else []


def frame_of(tokenizer: Any, use_template: bool) -> Frame:
    """Find a model's frame. A model that can think first is asked not to, since an answer has only a few tokens."""
    if not (use_template and tokenizer.chat_template):
        return Frame(leading_tokens(tokenizer), [])
    try:
        turn = [{"role": "user", "content": _MARK}]
        template = _DATE.sub(lambda call: repr(_TODAY.strftime(call[2])), tokenizer.get_chat_template())
        text = tokenizer.apply_chat_template(
            turn, chat_template=template, tokenize=False, add_generation_prompt=True, enable_thinking=False
        )
        head, tail = text.split(_MARK)
    except Exception as error:
        raise InputError(
            f"the model's chat template cannot hold one plain message ({describe(error)}). Pass --no-template."
        ) from error
    return Frame(*(tokenizer.encode(part, add_special_tokens=False) for part in (head, tail)))
