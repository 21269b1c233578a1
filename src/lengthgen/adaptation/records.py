"""Makes up lines that look alike, and questions that pick out one of them.

No wording here is a probe's, so that a probe can test whether the skill is general.
"""

import re
from string import ascii_lowercase, ascii_uppercase, digits
from typing import NamedTuple

from numpy.random import Generator

from lengthgen.probe.quizzes.quiz import Question

_LEADS = (
    "{key}",
    "{kind} {key}",
    "{kind} {other} {key}",
    "{Kind} {other} {key}",
    "{Kind} of {key}",
    "- {key}",
    "{key}:",
    "{Kind} {key}:",
    "{key} =",
    "{kind}[{key}] =",
    "{key} ->",
    "The {kind} of {key} is",
    "The {key} has {kind}",
    "{Key}'s {kind} was",
)
"""How a line starts. Many end with the key, since a very small model can match nothing farther back."""
_ENDS = (".", ".", "", ",", ";", " {other}.")
_REQUESTS = (
    "What is listed for {key}?",
    "What does the text say about {key}?",
    "Find the entry for {key}.",
    'Repeat the entry that begins "{lead}".',
    'Look through the text above, and complete this: "{lead}".',
    "Tell me the {kind} of {key}.",
    "Which {kind} goes with {key}? Quote it exactly.",
    "{Key}?",
)
_WORD = re.compile(r"[^\W\d_]{3,12}")
_SYMBOLS = (3, 4, 6, 36)
"""The sizes of alphabet that a lesson's values may have. With a small one, values overlap and are easy to confuse."""


class Record(NamedTuple):
    """A line, and the question whose answer is its value."""

    line: str
    question: Question


def words_of(text: str) -> list[str]:
    return sorted({word.lower() for word in _WORD.findall(text)})


def draw_records(words: list[str], count: int, rng: Generator) -> list[Record]:
    """Draw lines of one form, whose keys all differ."""
    form, end, request = (_pick(choices, rng) for choices in (_LEADS, _ENDS, _REQUESTS))
    kind, other = (draw_word(words, rng) for _ in range(2))
    sort = _pick(["number", "number", "number", "words", "letters"], rng)
    size = int(rng.integers(4, 8))
    alphabet = rng.permutation(list(digits if sort == "number" else ascii_uppercase + digits))
    symbols = "".join(alphabet[: rng.choice(_SYMBOLS)])
    records = []
    for key in dict.fromkeys(draw_word(words, rng) for _ in range(count)):
        names = {"key": key, "Key": key.capitalize(), "kind": kind, "Kind": kind.capitalize(), "other": other}
        lead = form.format(**names)
        value = _words(size // 2, words, rng) if sort == "words" else _letters(symbols, size, rng)
        question = Question("records", key, request.format(lead=lead, **names), lead, (value,), spare=0)
        records.append(Record(f"{lead} {value}{end.format(**names)}", question))
    return records


def _words(count: int, words: list[str], rng: Generator) -> str:
    return " ".join(draw_word(words, rng) for _ in range(count))


def draw_word(words: list[str], rng: Generator) -> str:
    """A word of the text, or now and then one that does not exist."""
    if words and rng.random() < 0.9:
        return _pick(words, rng)
    return _letters(ascii_lowercase, 4, rng)


def _letters(alphabet: str, size: int, rng: Generator) -> str:
    return "".join(_pick(alphabet, rng) for _ in range(size))


def _pick(choices: str | list[str] | tuple[str, ...], rng: Generator) -> str:
    return choices[rng.integers(len(choices))]
