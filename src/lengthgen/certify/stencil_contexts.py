"""Finds a real problem for every context that a task lists under its stencil, and reads contexts off examples."""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from operator import add

import numpy as np

from lengthgen.attention.stencil import ANY, Offset
from lengthgen.certify.contexts import EVERY_LENGTH, ContextSpace
from lengthgen.errors import InputError
from lengthgen.tasks import Sequences, Size, Task
from lengthgen.tasks.structure import StencilContext, StencilRule

_Ids = tuple[tuple[int, ...], ...]
_EXAMPLES = 4000
_ROUNDS = [Size(1, 1), Size(2, 1), Size(3, 1), Size(2, 2), Size(3, 3), *[Size(4, 4)] * 200]
"""The size of the examples in each round of the search. Short ones make better counterexamples."""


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
        self.claim = EVERY_LENGTH.format(inputs=rule.inputs)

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
