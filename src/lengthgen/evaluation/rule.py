"""Exact match on the pairs that were kept back from the search for a rule."""

from collections.abc import Iterator

import numpy as np

from lengthgen.errors import InputError, under
from lengthgen.evaluation.evaluator import EvalConfig
from lengthgen.evaluation.exact_match import ExactMatchEvaluator
from lengthgen.tasks import RuleTask, Sequences, Size, Task


class RuleEvaluator(ExactMatchEvaluator):
    """Scores each held-out pair at most once, against the user's answer and not the rule's."""

    task: RuleTask

    def __init__(self, task: RuleTask, config: EvalConfig) -> None:
        if config.shifts:
            raise InputError("a rule's pairs cannot be shifted", "shifts")
        if config.split == "validation":
            raise InputError(
                "a rule has no validation pairs, so it cannot be tuned. Its certificate takes their place."
            )
        super().__init__(task, config.defaults(lengths=list(task.tests)))
        with under("lengths"):
            for length in self.lengths:
                task.tests_at(length)

    def examples_at(self, size: Size) -> int:
        return min(super().examples_at(size), len(self.task.tests_at(size.length)))

    def notes(self) -> list[str]:
        return list(self.task.record["notes"])

    def notices(self) -> list[str]:
        return []  # `discover` has printed the notes with the rule

    def _draw(self, task: Task, rng: np.random.Generator, size: Size, hard: bool, step: int) -> Iterator[Sequences]:
        if hard:
            return iter(())
        known = self.task.tests_at(size.length)
        pairs = [known[at] for at in rng.permutation(len(known))[: self.examples_at(size)]]
        return (self.task.examples_of(pairs[start : start + step]) for start in range(0, len(pairs), step))
