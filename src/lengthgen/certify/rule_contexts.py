"""The contexts of a rule that was found in pairs, each of which is checked on an example of its own."""

from collections.abc import Iterator
from functools import cached_property

import numpy as np

from lengthgen.certify.stencil_contexts import StencilReader
from lengthgen.tasks import RuleTask, Sequences
from lengthgen.tasks.structure import StencilContext


class RuleContexts(StencilReader):
    """The contexts in a rule's table. A context that the rule leaves open is not covered."""

    source = "table"
    claim = (
        "Greedy decoding writes exactly what the found rule writes, at every length, wherever the rule's table has the "
        "context. Pairs cannot prove that this rule is the one that made them."
    )
    task: RuleTask

    def __init__(self, task: RuleTask) -> None:
        super().__init__(task, task.offsets)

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
