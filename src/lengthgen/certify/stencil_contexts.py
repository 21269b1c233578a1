"""Finds a real problem for every context that a task lists under its stencil, and reads contexts off examples."""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from operator import add

import numpy as np

from lengthgen.attention.stencil import ANY, Offset
from lengthgen.certify.contexts import drawn_examples, whole_claim
from lengthgen.errors import InputError
from lengthgen.tasks import Sequences, Size, Task
from lengthgen.tasks.stencil_rule import StencilContext, StencilRule

_EXAMPLES = 4000
_ROUNDS = [Size(1, 1), Size(2, 1), Size(3, 1), Size(2, 2), Size(3, 3), *[Size(4, 4)] * 200]
"""The size of the examples in each round of the search. Short ones make better counterexamples."""


class StencilReader:
    """Reads the contexts of a model whose pattern is a stencil, with BOS as the one sink."""

    def __init__(self, task: Task, offsets: Sequence[Offset]) -> None:
        self.task, self.offsets = task, offsets
        self.window = {"offsets": len(offsets), "sinks": 1}
        self._names = np.array([*task.names, ""])
        self._slots = lru_cache(maxsize=256)(self._find_slots)

    def read(self, example: Sequences) -> list[StencilContext]:
        return self._named(self._codes(example)[0])

    def _named(self, codes: np.ndarray) -> list[StencilContext]:
        return [StencilContext(token, tuple(seen), expected) for token, *seen, expected in self._names[codes].tolist()]

    def _codes(self, batch: Sequences) -> np.ndarray:
        """The tokens of each context, as (examples, predictions, offsets + 2)."""
        assert batch.places is not None and batch.real.all() and (batch.places == batch.places[0]).all()
        slots = self._slots(tuple(map(tuple, batch.places[0].tolist())), tuple(batch.target[0, 1:].tolist()))
        return np.pad(batch.tokens, ((0, 0), (0, 1)), constant_values=len(self._names) - 1)[:, slots]

    def _find_slots(self, ids: tuple[tuple[int, ...], ...], scored: tuple[bool, ...]) -> np.ndarray:
        """For each query that is scored: its own slot, that of the key at each offset or -1, and the next slot."""
        columns = [queries := [slot for slot, counts in enumerate(scored) if counts]]
        for offset in self.offsets:
            levels = [level for level, step in enumerate(offset) if step != ANY]
            steps, column = [offset[level] for level in levels], []
            earlier: dict[tuple[int, ...], list[int]] = {}
            for slot in range(1, len(ids) - 1):  # BOS is seen as a sink, wherever it lies
                earlier.setdefault(own := tuple(ids[slot][level] for level in levels), []).append(slot)
                if scored[slot]:
                    key, *others = earlier.get(tuple(map(add, own, steps)), [-1])
                    assert not others, "several tokens lie at one offset"
                    column.append(key)
            columns.append(column)
        return np.array([*columns, [slot + 1 for slot in queries]]).T


class StencilContexts(StencilReader):
    """The contexts that a task lists under its stencil."""

    source = "list of contexts"

    def __init__(self, task: Task, rule: StencilRule) -> None:
        super().__init__(task, rule.offsets)
        self.rule, self.claim = rule, whole_claim(rule.inputs)

    def witnesses(self) -> dict[str, dict[int, StencilContext]]:
        wanted, rng = set(self.rule.contexts()), np.random.default_rng(0)
        missing = set(wanted)
        problems: dict[str, dict[int, StencilContext]] = {}
        for size in _ROUNDS:
            batch = self.task.test_batch(rng, _EXAMPLES, size, hard=False)
            assert batch is not None
            codes, start = self._codes(batch), int(batch.target[0].argmax())
            flat = codes.reshape(-1, codes.shape[2])
            _, firsts = np.unique(np.ravel_multi_index(flat.T, [len(self._names)] * flat.shape[1]), return_index=True)
            for at, context in zip(firsts.tolist(), self._named(flat[firsts]), strict=True):
                if context in missing or context not in wanted:
                    row, place = divmod(at, codes.shape[1])
                    problem = self.rule.problem("".join(self.task.spell(batch.tokens[row, 1:start])))
                    if context not in wanted:
                        raise InputError(f"the task's {self.source} lacks one of its own example {problem}")
                    missing.remove(context)
                    problems.setdefault(problem, {})[place] = context
            if not missing:
                return problems
        raise InputError(f"no example was found for {len(missing):,} of the task's contexts, such as {min(missing)}")

    def example(self, problem: str) -> Sequences:
        return self.task.pose(problem)

    def checked_examples(self, rng: np.random.Generator) -> Iterator[Sequences]:
        return drawn_examples(self.task, rng, (1, 2, 3, 5, 24))
