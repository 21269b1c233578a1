"""Tasks in the manner of RULER (Hsieh et al., arXiv 2404.06654): needles, variable tracking and common words.

Their size is fixed by what fits in the short length, so that a longer context adds nothing but distance.
"""

from collections.abc import Iterator
from functools import cache, partial
from itertools import count, product
from string import ascii_uppercase
from typing import NamedTuple

from numpy.random import Generator

from lengthgen.probe.quiz import OWN, PromptWriter, Question, Quiz
from lengthgen.streams import Stream

TASKS = {
    "keys": "several keys",
    "queries": "several queries",
    "values": "several values",
    "variables": "variable tracking",
    "common_words": "common words",
    OWN: "your questions",
}
"""Each task's name in results.csv, and in a sentence."""
_WORDS = """
    acorn anchor apple badger bamboo banjo basket beetle bottle bucket cactus camel candle carpet carrot castle cherry
    cloud copper cricket daisy dolphin dragon eagle falcon feather garlic ginger goose hammer helmet honey jacket kettle
    ladder lemon lizard magnet maple marble mirror monkey onion orchid otter parrot pencil pepper piano pillow rabbit
    saddle salmon spider tiger tomato trumpet tulip turtle velvet violin wagon walnut zebra
"""
_NOUNS = _WORDS.split()
_FEWEST_KEYS, _MOST_KEYS, _VALUES, _HOPS = 3, 16, 3, 4
_COMMON, _TIMES = 4, 8
_FULLEST = 0.8
"""The share of the shortest context that facts may take."""
_SPARE = 6
"""The tokens of an answer, for each item, that are no part of it."""
_LINE = "Code for {}"
"""A code follows its key directly, since a very small model can match nothing farther back."""
_COPY = 'Copy the line that starts with "{}", with its five-digit number.'
"""Asked what the code is, a small instruct model often explains the word."""


class _Facts(NamedTuple):
    """Lines to hide in a text, in their order, and the questions about them."""

    lines: list[str]
    questions: list[Question]


def quizzes(writer: PromptWriter, filler: list[int], short: int, trial: int, everything: bool) -> Iterator[Quiz]:
    """Yield those of one trial that fit in the `short` length. Unless `everything`, only the one that is cheapest."""
    for number, layout in enumerate(("early", "spread")[: 1 + everything]):
        name = f"{layout}-{trial}"
        if facts := _fitting_facts(writer, name, short, partial(Stream.NEEDLES.generator, trial, number + 1)):
            lines = [writer.encode(f"\n{line}\n") for line in facts.lines]
            within = writer.room(facts.questions, short) if layout == "early" else None
            yield Quiz(name, facts.questions, partial(_hide, lines, filler, within), nested=layout == "early")
    if everything:
        yield from _common_words(writer, f"words-{trial}", short, Stream.NEEDLES.generator(trial, 3))


def _fitting_facts(writer: PromptWriter, name: str, short: int, new_generator: partial[Generator]) -> _Facts | None:
    """As many tasks as fit, and then as many keys."""
    for tasks, keys in product((4, 3, 2, 1), range(_MOST_KEYS, _FEWEST_KEYS - 1, -1)):
        facts = _facts(name, new_generator(), keys, list(TASKS)[:tasks])
        taken = sum(len(writer.encode(f"\n{line}\n")) for line in facts.lines)
        if taken <= _FULLEST * writer.room(facts.questions, short):
            return facts
    return None


def _facts(name: str, rng: Generator, keys: int, tasks: list[str]) -> _Facts:
    nouns, numbers = rng.permutation(_NOUNS).tolist(), [str(10_000 + n) for n in rng.permutation(90_000)[:32]]
    labels = (f"{name}-{number}" for number in count(1))

    def question(task: str, text: str, lead: str, references: list[str]) -> list[Question]:
        return [Question(task, next(labels), text, lead, tuple(references), _SPARE * len(references))] * (task in tasks)

    codes = {nouns.pop(): numbers.pop() for _ in range(keys)}
    lines, questions = [f"{_LINE.format(noun)} {code}." for noun, code in codes.items()], []
    for noun, code in codes.items():
        lead = _LINE.format(noun)
        questions += question("keys", _COPY.format(lead), lead, [code])
    one, other = rng.permutation(list(codes))[:2]
    both = f"{one} and {other}"
    questions += question(
        "queries", f"What are the codes for {both}?", f"The codes for {both} are", [codes[one], codes[other]]
    )
    if "values" in tasks:
        noun, values = nouns.pop(), [numbers.pop() for _ in range(_VALUES)]
        lines += [f"Ticket for {noun} {value}." for value in values]
        questions += question(
            "values", f"What are all the tickets for {noun}?", f"The three tickets for {noun} are", values
        )
    lines = rng.permutation(lines).tolist()
    if "variables" in tasks:
        value, names = numbers.pop(), [letter + "".join(rng.choice(list(ascii_uppercase), 2)) for letter in "QXZJV"]
        places = sorted(rng.integers(len(lines) + 1, size=_HOPS + 1))
        for hop, (place, source) in enumerate(zip(places, [value, *names], strict=False)):
            lines.insert(place + hop, f"Let {names[hop]} = {source}.")
        asked, lead = f"Which variables are equal to {value}?", f"The five variables that are equal to {value} are"
        questions += question("variables", asked, lead, names)
    return _Facts(lines, questions)


def _hide(lines: list[list[int]], filler: list[int], within: int | None, size: int) -> list[int]:
    """Spread lines evenly over the first `within` tokens of a text of `size`, or else over all of it."""
    taken = sum(map(len, lines))
    text, span = filler[: size - taken], min(within or size, size) - taken
    for number, line in reversed(list(enumerate(lines))):
        at = span * (2 * number + 1) // (2 * len(lines))
        text[at:at] = line
    return text


def _common_words(writer: PromptWriter, name: str, short: int, rng: Generator) -> Iterator[Quiz]:
    """A list in which a few words occur several times, and every other once."""
    pairs = rng.permutation([f"{a}-{b}" for a, b in product(_NOUNS, repeat=2) if a != b]).tolist()
    common, seed = pairs[:_COMMON], int(rng.integers(2**32))
    asked, lead = f"Which {_COMMON} words occur most often in this list?", f"The {_COMMON} most frequent words are"
    question = Question("common_words", name, asked, lead, tuple(common), _SPARE * _COMMON)
    repeated = [writer.encode(f" {word},") for word in common] * _TIMES

    @cache
    def context(size: int) -> list[int]:
        items, left = list(repeated), size - sum(map(len, repeated))
        for word in (f"{pair}{turn or ''}" for turn in count() for pair in pairs[_COMMON:]):
            if (left := left - len(item := writer.encode(f" {word},"))) < 0:
                break
            items.append(item)
        return [token for at in Stream.NEEDLES.generator(seed, size).permutation(len(items)) for token in items[at]]

    if 1.5 * sum(map(len, repeated)) <= writer.room([question], short):
        yield Quiz(name, [question], context)
