"""Short chats with the source model, by which an adapted model keeps its manners and is tested for them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.random import Generator

from lengthgen.adaptation.records import draw_word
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
_CHATS = 48
_AT_ONCE = 16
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
    """Let the model reply to requests about pieces of `text` and about `words`, in chats of up to `size` tokens."""
    turns = []
    for number in range(_CHATS // 2):
        start = rng.integers(len(text) - size // 3)
        request = writer.encode(f"\n\n{_ABOUT_A_TEXT[number % len(_ABOUT_A_TEXT)]}")
        turns.append((text[start : start + size // 3].tolist(), request + writer.frame.tail))
    for number in range(_CHATS // 2):
        wording = _ABOUT_A_WORD[number % len(_ABOUT_A_WORD)].format(draw_word(words, rng))
        turns.append(([], writer.encode(wording) + writer.frame.tail))
    budget = reply_budget(size)
    turns = [turn for turn in turns if len(writer.frame.head) + sum(map(len, turn)) + budget <= size]
    replies = replies_to(model, [writer.frame.head + piece + request for piece, request in turns], ends, budget)
    return [Chat(*turn, reply) for turn, reply in zip(turns, replies, strict=True)]


def reply_budget(size: int) -> int:
    return min(_MOST_REPLY, size // 4)


@torch.no_grad()
def replies_to(model: Any, prompts: list[list[int]], ends: Sequence[int], budget: int) -> list[list[int]]:
    """Decode greedily, up to and including a token that ends a turn."""
    replies = []
    for start in range(0, len(prompts), _AT_ONCE):
        rows = [torch.tensor(prompt, device=model.device) for prompt in prompts[start : start + _AT_ONCE]]
        padded = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=-1, padding_side="left")
        greedy = {"do_sample": False, "num_beams": 1, "repetition_penalty": 1.0, "max_new_tokens": budget}
        output = model.generate(
            padded.clamp(min=0), attention_mask=(padded >= 0).long(), eos_token_id=list(ends) or None, **greedy
        )
        for row in output[:, padded.shape[1] :].tolist():
            end = next((place for place, token in enumerate(row) if token in ends), len(row))
            replies.append(row[: end + 1])
    return replies
