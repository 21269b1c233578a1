"""The contexts that a certificate has to cover: under an ID window, under a stencil, and under a found rule.

A context is all that one layer sees at a token, with the token that must come next. Under a local pattern a task has
finitely many, however long its examples grow.
"""

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property, lru_cache
from itertools import product
from operator import add
from typing import Any

import numpy as np

from lengthgen.attention.stencil import ANY, Offset
from lengthgen.certify.window_search import Context, enumerate_contexts, multiset
from lengthgen.errors import InputError
from lengthgen.patterns import IdWindowPattern
from lengthgen.tasks import Columns, Sequences, Size, Task
from lengthgen.tasks.rule_task import RuleTask
from lengthgen.tasks.structure import StencilContext, StencilRule

_EVERY_LENGTH = "Greedy decoding writes exactly the right response and EOS for {inputs}, at every length."
_Ids = tuple[tuple[int, ...], ...]
_EXAMPLES = 4000
_ROUNDS = [Size(1, 1), Size(2, 1), Size(3, 1), Size(2, 2), Size(3, 3), *[Size(4, 4)] * 200]
"""The size of the examples in each round of the search. Short ones make better counterexamples."""


class ContextSpace:
    """The contexts of a model on a task. Each is hashable, and names the token that is `expected`."""

    task: Task
    source: str
    """What the task declares its contexts by, in words."""
    claim: str
    """What holds if a model is right in every context."""
    window: dict[str, int]
    """The pattern's sizes."""
    checked_lengths = (1, 2, 3, 5, 150)

    def witnesses(self) -> Mapping[str, Mapping[int, Any]]:
        """Short problems that hold every context between them, each with its contexts by place in the response."""
        raise NotImplementedError

    def read(self, example: Sequences) -> Sequence[Any]:
        """The context of each prediction in a one-row example, read off its tokens and IDs."""
        raise NotImplementedError

    def example(self, problem: str) -> Sequences:
        """Write a witness with its response."""
        return self.task.pose(problem)

    def checked_examples(self, rng: np.random.Generator) -> Iterator[Sequences]:
        """Draw a few random and a few hard examples of each length, to compare the task's declaration with."""
        for length, hard in product(self.checked_lengths, (False, True)):
            batch = self.task.test_batch(rng, 8, Size(length), hard)
            if batch is not None:
                yield from (batch[row : row + 1] for row in range(len(batch)))


class ColumnContexts(ContextSpace):
    """The contexts of a model whose pattern is an ID window."""

    source = "state machine"

    def __init__(self, task: Task, machine: Columns, window: IdWindowPattern.Config) -> None:
        self.task = task
        self.machine = machine
        self.claim = _EVERY_LENGTH.format(inputs=machine.inputs)
        self.window = window.model_dump()
        self._window = window

    def witnesses(self) -> dict[str, dict[int, Context]]:
        problems: dict[str, dict[int, Context]] = {}
        for context, (problem, place) in enumerate_contexts(self.machine, self._window).items():
            problems.setdefault(problem, {})[place] = context
        if not problems:
            raise InputError("the task's state machine has no path that ends")
        return problems

    def read(self, example: Sequences) -> list[Context]:
        assert example.places is not None
        window = self._window
        names = self.task.spell(example.tokens[0])
        ids = example.places[0, :, 0].tolist()
        sinks = multiset(names[: window.sinks])
        first_query = int(example.target[0].argmax()) - 1
        by_id: dict[int, str] = {}
        contexts = []
        for slot in range(len(names) - 1):
            if slot >= window.sinks:
                by_id[ids[slot]] = multiset(by_id.get(ids[slot], "") + names[slot])
            if slot >= first_query:
                near = tuple(by_id.get(ids[slot] + step, "") for step in range(-window.behind, window.ahead + 1))
                contexts.append(Context(names[slot], sinks, near, names[slot + 1]))
        return contexts


class StencilReader(ContextSpace):
    """Reads the contexts of a model whose pattern is a stencil, with BOS as the one sink."""

    def __init__(self, task: Task, offsets: Sequence[Offset]) -> None:
        self.task = task
        self.offsets = offsets
        self.window = {"offsets": len(offsets), "sinks": 1}
        self._names = np.array([*task.names, ""])  # the last stands for an offset without a key
        self._slots = lru_cache(maxsize=256)(self._find_slots)

    def read(self, example: Sequences) -> list[StencilContext]:
        return self._named(self._codes(example)[0])

    def _named(self, codes: np.ndarray) -> list[StencilContext]:
        return [StencilContext(token, tuple(seen), expected) for token, *seen, expected in self._names[codes].tolist()]

    def _codes(self, batch: Sequences) -> np.ndarray:
        """The tokens of each context, as (examples, predictions, offsets + 2)."""
        assert batch.places is not None and batch.real.all() and (batch.places == batch.places[0]).all()
        ids = tuple(map(tuple, batch.places[0].tolist()))
        slots = self._slots(ids, tuple(batch.target[0, 1:].tolist()))
        return np.pad(batch.tokens, ((0, 0), (0, 1)), constant_values=len(self._names) - 1)[:, slots]

    def _find_slots(self, ids: _Ids, scored: tuple[bool, ...]) -> np.ndarray:
        """For each query that is scored: its own slot, the slot of the key at each offset, and the next slot."""
        queries = np.flatnonzero(scored)
        keys = [_keys_at(offset, ids, scored) for offset in self.offsets]
        return np.array([queries, *keys, queries + 1]).T


def _keys_at(offset: Offset, ids: _Ids, scored: tuple[bool, ...]) -> list[int]:
    """For each query that is scored, the slot of the key at one offset from it, or -1."""
    levels = [level for level, step in enumerate(offset) if step != ANY]
    steps = [offset[level] for level in levels]
    slots_by_id: dict[tuple[int, ...], list[int]] = {}
    keys = []
    for slot in range(1, len(ids) - 1):  # BOS is seen as a sink, wherever it lies
        own = tuple(ids[slot][level] for level in levels)
        slots_by_id.setdefault(own, []).append(slot)
        if scored[slot]:
            key, *others = slots_by_id.get(tuple(map(add, own, steps)), [-1])
            assert not others, "several tokens lie at one offset"
            keys.append(key)
    return keys


class StencilContexts(StencilReader):
    """The contexts that a task lists under its stencil."""

    source = "list of contexts"
    checked_lengths = (1, 2, 3, 5, 24)

    def __init__(self, task: Task, rule: StencilRule) -> None:
        super().__init__(task, rule.offsets)
        self.rule = rule
        self.claim = _EVERY_LENGTH.format(inputs=rule.inputs)

    def witnesses(self) -> dict[str, dict[int, StencilContext]]:
        """Draw examples until they have shown every context that the task lists."""
        listed = set(self.rule.contexts())
        missing = set(listed)
        rng = np.random.default_rng(0)
        problems: dict[str, dict[int, StencilContext]] = {}
        for size in _ROUNDS:
            batch = self.task.test_batch(rng, _EXAMPLES, size, hard=False)
            assert batch is not None
            for context, row, place in self._distinct_contexts(batch):
                if context not in listed:
                    problem = self._problem(batch, row)
                    raise InputError(f"the task's {self.source} lacks one of its own example {problem}")
                if context in missing:
                    missing.remove(context)
                    problems.setdefault(self._problem(batch, row), {})[place] = context
            if not missing:
                return problems
        raise InputError(f"no example was found for {len(missing):,} of the task's contexts, such as {min(missing)}")

    def _distinct_contexts(self, batch: Sequences) -> Iterator[tuple[StencilContext, int, int]]:
        """Each different context in a batch, with the row and the place of its first occurrence."""
        codes = self._codes(batch)
        flat = codes.reshape(-1, codes.shape[2])
        # One number for each context, since `np.unique` is slow on rows.
        _, firsts = np.unique(np.ravel_multi_index(flat.T, [len(self._names)] * flat.shape[1]), return_index=True)
        rows, places = np.divmod(firsts, codes.shape[1])
        return zip(self._named(flat[firsts]), rows.tolist(), places.tolist(), strict=True)

    def _problem(self, batch: Sequences, row: int) -> str:
        prompt = batch.tokens[row, 1 : batch.target[0].argmax()]
        return self.rule.problem("".join(self.task.spell(prompt)))


class RuleContexts(StencilReader):
    """The contexts in a rule's table. A context that the rule leaves open is not covered."""

    source = "table"
    claim = (
        "Greedy decoding writes exactly what the found rule writes, at every length, wherever the rule's table has the "
        "context. Pairs cannot prove that this rule is the one that made them."
    )
    task: RuleTask

    def witnesses(self) -> dict[str, dict[int, StencilContext]]:
        return {name: {0: context} for name, context in zip(self._rows, self.task.contexts(), strict=True)}

    def example(self, problem: str) -> Sequences:
        return self.task.fragments(self.task.entries[self._rows[problem], None])

    def checked_examples(self, rng: np.random.Generator) -> Iterator[Sequences]:
        """Random prompts, as far as the rule can answer them."""
        rule = self.task.rule
        for length in self.checked_lengths * 8:
            sizes = [int(rng.integers(1, limit or length, endpoint=True)) for limit in rule.limits]
            fields = tuple(
                "".join(rng.choice(list(alphabet), size)) for alphabet, size in zip(rule.alphabets, sizes, strict=True)
            )
            written, ended = rule.write(fields)
            example = self.task.example_of(fields, written)
            example.target[0, -1] = ended
            if example.target.any():
                yield example

    @cached_property
    def _rows(self) -> dict[str, int]:
        """The row of each context in the table, by the words that stand for a problem in a counterexample."""
        return {f"taps that read {context.seen}": row for row, context in enumerate(self.task.contexts())}
