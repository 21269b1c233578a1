"""Several tasks at once. Each example starts with its part's name in place of BOS.

[add] 6 5 + 4 9 = 4 1 1 $      [copy] 3 8 1 = 3 8 1 $
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cached_property, reduce
from operator import itemgetter, or_
from typing import Annotated, Any, Self

import numpy as np
from numpy.random import Generator
from pydantic import Field

from lengthgen.config.registry import Choice, as_table
from lengthgen.config.spec import Positive, Spec, TestName
from lengthgen.errors import InputError, shorten, suggest, under
from lengthgen.ids import InputBounds
from lengthgen.tasks.base import Sequences, Size
from lengthgen.tasks.from_files import FileSource
from lengthgen.tasks.symbolic import Task


class _Weight(Spec):
    weight: Annotated[Positive, Field(le=1e12)] = 1.0


class Mixture(Task):
    """Train on several tasks by weight, and test each apart."""

    class Config(Task.Config):
        parts: Annotated[dict[TestName, Any], Field(min_length=1, max_length=100)]
        """Tasks by name, each with its options and a `weight`, by default 1. They inherit the mixture's options."""

    @classmethod
    def choose_parts(cls, config: Config, choose: Callable[[Any], Choice[Any]]) -> dict[str, Choice[Any]]:
        inherited = config.model_dump(exclude={"parts"}, exclude_defaults=True)
        chosen = {}
        for name, value in sorted(config.parts.items()):  # their order numbers the tokens, and must not be the file's
            with under(f"parts.{name}"):
                table = as_table(value)
                _Weight.read({"weight": table.pop("weight", 1.0)})
                chosen[name] = choose(inherited | table)
                if not issubclass(chosen[name].cls, Task) or issubclass(chosen[name].cls, Mixture | FileSource):
                    raise InputError(f'a part must draw its own examples, which "{table["kind"]}" does not')
        if config.train_length not in [part.config.train_length for part in chosen.values()]:  # type: ignore[attr-defined]
            raise InputError("no part trains up to this length, so no verdict could rest on it", "train_length")
        return chosen

    def __init__(self, config: Config, tasks: Mapping[str, Task]) -> None:
        super().__init__(config)
        markers = [f"[{name}]" for name in tasks]
        self.symbols = [*markers, *(symbol for task in tasks.values() for symbol in task.names[1:])]
        self._separator = " " if any(task._separator for task in tasks.values()) else ""
        # A batch has one number of ID levels, so coupled IDs are dropped unless all parts agree in that.
        keeps_ids = len({len(task.footprint(None).places) for task in tasks.values()}) == 1
        self.parts = {name: Part(task, self.names, f"[{name}]", keeps_ids) for name, task in tasks.items()}
        weights = np.array([as_table(config.parts[name]).get("weight", 1) for name in tasks])
        self.shares = weights / weights.sum()
        units = {tasks[name].unit for name in self.judged}
        self.unit = units.pop() if len(units) == 1 else "each part's units"

    @property
    def judged(self) -> list[str]:
        """The parts that train up to the mixture's own length. Verdicts rest on these."""
        return [name for name, part in self.parts.items() if part.config.train_length == self.config.train_length]

    def tested_problems(self) -> list[dict[str, Any]]:
        problems = []
        for name in self.judged:
            kind = as_table(self.config.parts[name])["kind"]
            problems += [{"kind": kind, **options} for options in self.parts[name].task.tested_problems()]
        return sorted(problems, key=itemgetter("kind"))

    def data_warnings(self, longest: int, coupled: bool) -> list[str]:
        return [warning for part in self.parts.values() for warning in part.task.data_warnings(longest, coupled)]

    def training_batch(self, rng: Generator, count: int) -> Sequences:
        return self._draw(rng, count, hard_share=0)

    def mixed_batch(self, rng: Generator, count: int, hard_share: float) -> Sequences:
        if not any(part.has_hard_examples for part in self.parts.values()):
            raise InputError("no part has hard examples", "train.hard_share")
        return self._draw(rng, count, hard_share)

    def _draw(self, rng: Generator, count: int, hard_share: float) -> Sequences:
        # One offset for all, so that each part gets its share on average, and never a whole example more or less.
        ends = np.floor(count * self.shares.cumsum()[:-1] + rng.random()).astype(int).clip(max=count)
        counts = np.diff([0, *ends, count]).tolist()
        shares = zip(self.parts.values(), counts, strict=True)
        return Sequences.stack([part.draw(rng, rows, hard_share) for part, rows in shares if rows])

    def test_batch(self, rng: Generator, count: int, size: Size, hard: bool) -> Sequences | None:
        """Draw examples of the first judged part. Scores are measured part by part."""
        return self.parts[self.judged[0]].test_batch(rng, count, size, hard)

    def least_tokens(self, size: Size) -> int:
        return max(self._measure_parts(lambda part: part.least_tokens(size)))

    def footprint(self, size: Size | None) -> InputBounds:
        return reduce(or_, self._measure_parts(lambda part: part.footprint(size)))

    def _measure_parts(self, measure: Callable[["Part"], Any]) -> list[Any]:
        """Measure each part. An error names the part."""
        found = []
        for name, part in self.parts.items():
            try:
                found.append(measure(part))
            except InputError as error:
                raise type(error)(f'in the part "{name}", {error}') from error.__cause__
        return found

    def up_to(self, length: int) -> Self:
        """Each part is shortened by the same share of its own training length."""
        whole = self.config.train_length

        def shortened(task: Task) -> Task:
            share = math.ceil(task.config.train_length * length / whole)
            return task.up_to(max(share, min(length, task.config.min_length)))

        tasks = {name: shortened(part.task) for name, part in self.parts.items()}
        return type(self)(self._config_up_to(length), tasks)

    def route(self, problem: str) -> tuple["Part", str]:
        """The part that a typed problem names, and the rest of the problem."""
        name, colon, rest = problem.partition(":")
        if colon:
            name = name.strip().lower()
        if not colon or name not in self.parts:
            raise InputError(
                f'start with a part\'s name, as in "{self.judged[0]}: …", not {shorten(problem)!r}. '
                + suggest(name, self.parts)
            )
        return self.parts[name], rest.lstrip(" ")

    def pose(self, problem: str) -> Sequences:
        part, rest = self.route(problem)
        return part.pose(rest)


class Part(Task):
    """One task of a mixture, written in the mixture's tokens."""

    def __init__(self, task: Task, names: list[str], marker: str, keeps_ids: bool) -> None:
        super().__init__(task.config)
        self.task = task
        self.symbols = names[1:]
        self._separator = task._separator
        self._keeps_ids = keeps_ids
        self._marker = self.codes[marker]
        self._tokens = np.array([self.codes[name] for name in task.names])

    def _translate(self, own: Sequences) -> Sequences:
        tokens = self._tokens[own.tokens]
        tokens[:, 0] = self._marker
        digits = np.zeros_like(own.real) if own.digits is None else own.digits
        return Sequences(tokens, own.real, own.target, own.places if self._keeps_ids else None, digits)

    @cached_property
    def has_hard_examples(self) -> bool:
        return self.test_batch(np.random.default_rng(0), 1, Size(self.config.train_length), True) is not None

    def draw(self, rng: Generator, count: int, hard_share: float) -> Sequences:
        if hard_share and self.has_hard_examples:
            return self._translate(self.task.mixed_batch(rng, count, hard_share))
        return self._translate(self.task.training_batch(rng, count))

    def test_batch(self, rng: Generator, count: int, size: Size, hard: bool) -> Sequences | None:
        own = self.task.test_batch(rng, count, size, hard)
        return None if own is None else self._translate(own)

    def pose(self, problem: str) -> Sequences:
        return self._translate(self.task.pose(problem))

    def answer(self, response: str) -> str:
        return self.task.answer(response)

    def cells(self, size: Size) -> int:
        return self.task.cells(size)

    def least_tokens(self, size: Size) -> int:
        return self.task.least_tokens(size)

    def footprint(self, size: Size | None) -> InputBounds:
        bounds = self.task.footprint(size)
        return bounds if self._keeps_ids else replace(bounds, places=())
