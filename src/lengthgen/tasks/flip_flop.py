"""Flip-flop language modelling (Liu et al., arXiv 2306.00946). Only the bit after each read is scored.

$ w 1 i 0 r 1 w 0 i 1 r 0 $
            ^           ^
"""

import re
from collections.abc import Iterable
from typing import Annotated, Any, ClassVar

from numpy.random import Generator
from pydantic import Field

from lengthgen.config.spec import Fraction, Length
from lengthgen.errors import InputError, shorten
from lengthgen.tasks import numbers
from lengthgen.tasks.base import Size
from lengthgen.tasks.symbolic import Example, Task


class FlipFlop(Task):
    """Recall the last bit that was written, past instructions that are to be ignored."""

    class Config(Task.Config):
        min_length: Annotated[Length, Field(ge=2)] = 2
        """The shortest example. The first instruction is a write, and the last a read."""
        ignore: Fraction = 0.8
        """The chance that any other instruction is to be ignored. Writes and reads share the rest equally."""

    symbols = "01wri"
    unit = "instructions"
    shifted_tests: ClassVar[dict[str, dict[str, Any]]] = {"sparse": {"ignore": 0.98}, "dense": {"ignore": 0.1}}
    _tokens_per_cell = 2

    def least_tokens(self, size: Size) -> int:
        if size.length < 2:
            raise InputError("flip-flop needs at least 2 instructions, a write and a read")
        return super().least_tokens(size)

    def example(self, rng: Generator, length: int) -> Example:
        used = (1 - self.config.ignore) / 2
        between = rng.choice(list("wri"), length - 2, p=[used, used, self.config.ignore]).tolist()
        bits = rng.choice(list("01"), length).tolist()
        return _example(zip(["w", *between, "r"], bits, strict=True))

    def parse(self, problem: str) -> Example:
        text = numbers.check_length("".join(numbers.strip_problem(problem).lower().split()))
        if not re.fullmatch(r"w[01](?:[wi][01]|r)*+(?<=r)", text):
            raise InputError(
                f'expected instructions such as "w1 i0 r", not {shorten(problem)!r}. The first is a write, '
                "the last is a read, and reads have no bit."
            )
        return _example(re.findall("([wri])([01]?)", text))


def _example(instructions: Iterable[tuple[str, str]]) -> Example:
    """Write out instructions with their bits. The bit of a read is replaced by the right one."""
    parts = []
    memory = ""
    for instruction, bit in instructions:
        if instruction == "w":
            memory = bit
        parts.append(instruction + (memory if instruction == "r" else bit))
    text = "".join(parts)
    start = text.index("r") + 1
    return Example(text[:start], text[start:], scored=[before == "r" for before in text[start - 1 : -1]])
