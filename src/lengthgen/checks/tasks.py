"""Looks for faults in a task that would make its scores say less than they seem to."""

import numpy as np

from lengthgen.errors import shorten
from lengthgen.tasks import Pairs, Sequences, Size, Task

_TOKENS = 20_000
"""About how many tokens are drawn for one check."""


def task_warnings(task: Task, longest: int, coupled: bool) -> list[str]:
    """Warn of what a report's reader must know. `coupled` says that the model is given the task's own IDs."""
    name, size, warnings = type(task).__name__, Size(task.config.train_length), []
    count = min(max(_TOKENS // task.footprint(size).tokens, 1), 64)
    first, again = (task.test_batch(np.random.default_rng(0), count, size, False) for _ in range(2))
    assert first is not None and again is not None
    if not np.array_equal(first.tokens, again.tokens):
        warnings.append(
            f"{name} draws from something other than `rng`, so methods and seeds get different examples, "
            "and no run can be repeated"
        )
    if longest > size.length and task.footprint(Size(longest)).tokens <= task.footprint(size).tokens:
        warnings.append(
            f"{name}'s examples are no longer at length {longest:,} than at {size.length:,}, "
            "so passing there does not show that a model handles longer inputs"
        )
    if coupled and _ids_follow_content(first):
        warnings.append(
            f"{name} gives different IDs to responses whose prompts have the same IDs. The model is given "
            "those IDs, also while decoding, so they may give away the answer or its length"
        )
    return warnings


def pairs_warnings(task: Pairs) -> list[str]:
    """Warn of pairs that may have been misread, or that no model could get right."""
    conflicts, warnings = task.facts["conflicts"], list(task.facts["notices"])
    if conflicts["prompts"]:
        warnings.append(
            f"{conflicts['prompts']:,} of the prompts have several answers, as in lines "
            f"{' and '.join(map(str, conflicts['lines']))}, so no model can get all pairs right"
        )
    if unseen := "".join(sorted(task.table.missing_from(task.split.train, set(task.symbols)))):
        warnings.append(f"no training pair has the characters {shorten(unseen)!r}, so a model cannot learn them")
    return warnings


def _ids_follow_content(examples: Sequences) -> bool:
    """Whether two examples agree in their prompts' IDs, and differ in the IDs of their responses before either ends."""
    if examples.places is None:
        return False
    longest: dict[bytes, np.ndarray] = {}
    for row in range(len(examples)):
        places, target = examples.places[row], examples.target[row]
        prompt, response = places[examples.real[row] & ~target].tobytes(), places[target][:-1]
        shorter, longest[prompt] = sorted((longest.get(prompt, response), response), key=len)
        if not np.array_equal(shorter, longest[prompt][: len(shorter)]):
            return True
    return False
