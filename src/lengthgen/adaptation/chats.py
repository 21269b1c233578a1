"""Short chats with the source model, by which an adapted model keeps its manners and is tested for them."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.random import Generator

from lengthgen.adaptation.records import draw_word
from lengthgen.devices import seeded
from lengthgen.probe.quizzes.quiz import PromptWriter

_ABOUT_A_TEXT = (
    "Sum up the text above in one sentence.",
    "What is the first paragraph about?",
    "Who or what is named at the start of this text?",
    "Put the opening words more simply.",
    "Quote the first sentence.",
    "Ask one question about this text.",
    "Give this text a title.",
    "Which numbers or dates occur above?",
)
_ABOUT_A_WORD = (
    'What does "{}" mean?',
    "Write two lines of verse about {}.",
    "Hello! Could you help me with {}?",
    "List three facts about {}.",
    "Write a Python function called {}.",
    "Draft a short email about {}.",
    'Use the word "{}" in a sentence.',
    "I am worried about {}. What should I do?",
)
_OPENINGS = "What Who Which How Where Is Why When Write Hi Name I Can Give Please Tell".split()  # noqa: SIM905
"""The model finishes the user's turn from each. That gives far more kinds of request than a list could."""
_FIRST_SENTENCE = re.compile(r"[^.?!\n]*[.?!]?")
TEST_REQUESTS = (
    "Good morning. How are you?",
    "What is the capital of Japan?",
    "How do I boil an egg?",
    "Why is the sky blue?",
    "Translate into French: Thank you very much.",
    "Correct the grammar: She have two cat.",
    "Suggest a name for a bakery.",
    "What is 12 plus 7?",
)
"""None is trained on."""
_OF_EACH_FORM = 24
_OWN_REQUESTS = 128
_MOST_REQUEST = 20
_AT_ONCE = 32
_MOST_REPLY = 96


class Chat(NamedTuple):
    """A user's turn, which may start with a text, and the source's reply, as tokens."""

    text: list[int]
    request: list[int]
    """With the template's tokens up to the reply."""
    reply: list[int]


def hold_chats(
    model: Any, writer: PromptWriter, ends: Sequence[int], text: np.ndarray, words: list[str], size: int, rng: Generator
) -> list[Chat]:
    """Let the model reply to requests about `text`, about `words` and of its own, in chats of up to `size` tokens."""
    turns = []
    for number in range(_OF_EACH_FORM):
        start = rng.integers(len(text) - size // 3)
        request = writer.encode(f"\n\n{_ABOUT_A_TEXT[number % len(_ABOUT_A_TEXT)]}")
        turns.append((text[start : start + size // 3].tolist(), request + writer.frame.tail))
    for number in range(_OF_EACH_FORM):
        wording = _ABOUT_A_WORD[number % len(_ABOUT_A_WORD)].format(draw_word(words, rng))
        turns.append(([], writer.encode(wording) + writer.frame.tail))
    for wording in _own_requests(model, writer, ends, rng):
        turns.append(([], writer.encode(wording) + writer.frame.tail))
    budget = reply_budget(size)
    turns = [turn for turn in turns if len(writer.frame.head) + sum(map(len, turn)) + budget <= size]
    replies = replies_to(model, [writer.frame.head + piece + request for piece, request in turns], ends, budget)
    return [Chat(*turn, reply) for turn, reply in zip(turns, replies, strict=True)]


def _own_requests(model: Any, writer: PromptWriter, ends: Sequence[int], rng: Generator) -> list[str]:
    """Requests of one sentence. Replies to longer ones seldom end soon, and the model would unlearn when to end."""
    openings = [writer.encode(_OPENINGS[number % len(_OPENINGS)]) for number in range(_OWN_REQUESTS)]
    prompts = [writer.frame.head + opening for opening in openings]
    with seeded(int(rng.integers(2**32)), model.device):
        rests = replies_to(model, prompts, ends, _MOST_REQUEST, sampled=True)
    requests = []
    for opening, rest in zip(openings, rests, strict=True):
        text = writer.tokenizer.decode(opening + [token for token in rest if token not in ends])
        requests.append(_FIRST_SENTENCE.findall(text)[0])
    return requests


def reply_budget(size: int) -> int:
    return min(_MOST_REPLY, size // 4)


@torch.no_grad()
def replies_to(
    model: Any, prompts: list[list[int]], ends: Sequence[int], budget: int, sampled: bool = False
) -> list[list[int]]:
    """Decode, by default greedily, up to and including a token that ends a turn."""
    rule = {"do_sample": sampled, "num_beams": 1, "repetition_penalty": 1.0, "max_new_tokens": budget}
    if sampled:
        rule |= {"temperature": 1.0, "top_k": 50, "top_p": 1.0}
    replies = []
    for start in range(0, len(prompts), _AT_ONCE):
        rows = [torch.tensor(prompt, device=model.device) for prompt in prompts[start : start + _AT_ONCE]]
        padded = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=-1, padding_side="left")
        output = model.generate(
            padded.clamp(min=0), attention_mask=(padded >= 0).long(), eos_token_id=list(ends) or None, **rule
        )
        for row in output[:, padded.shape[1] :].tolist():
            end = next((place for place, token in enumerate(row) if token in ends), len(row))
            replies.append(row[: end + 1])
    return replies
