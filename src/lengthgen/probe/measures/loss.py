"""Measures the loss on the last tokens of a passage, as the context before them grows."""

from collections.abc import Iterator
from functools import partial
from itertools import product

import numpy as np

from lengthgen.evaluation.perplexity import bin_positions
from lengthgen.pretrained.predictor import HFPredictor
from lengthgen.probe.measures.base import Measure, PlannedMeasurement, predict, settings_of, truncated
from lengthgen.probe.passages import Passage
from lengthgen.probe.plan import BASELINES, ProbePlan
from lengthgen.store.probe_folder import LossKind, LossValues, Placement, ProbeFolder

_SAMPLED_PER_OCTAVE = 128
_FIRST_PASSAGES = 2
_COLLAPSE = 1.0
"""Nats above the stock model's worst passage at its trained length. No other passage could then save a method."""


class LossMeasure(Measure):
    """The loss of the methods that are measured in full, and of every extension where no forecast screens them."""

    def __init__(self, plan: ProbePlan, folder: ProbeFolder) -> None:
        super().__init__(plan)
        self.folder = folder
        self.lengths = sorted({*plan.lengths, plan.reference})
        in_range = [length for length in self.lengths if not plan.table_rows or length <= plan.table_rows]
        self._longest_in_range = max(in_range, default=self.lengths[0])

    def screening(self) -> Iterator[PlannedMeasurement]:
        plan = self.plan
        if plan.picks_finalists or plan.edition < 3:  # earlier editions screen even the methods that were named
            for name, passage in product(plan.extensions, plan.screening_passages):
                yield self.measurement("screening", name, plan.longest, passage)

    def first_passages(self, names: list[str]) -> Iterator[PlannedMeasurement]:
        """Every passage up to the trained length, and the first few past it, which show whether a method collapses."""
        for name, length in self._cells(names):
            for passage in self._split(length)[0]:
                yield self._reported(name, length, passage)

    def other_passages(self, names: list[str]) -> Iterator[PlannedMeasurement]:
        for name, length in self._cells(names):
            others = self._split(length)[1]
            if others and not self._collapses(name, length):
                yield from (self._reported(name, length, passage) for passage in others)

    def stored(self, name: str, length: int, passage: Passage) -> LossValues | None:
        """A method's loss on a passage, if it has been measured."""
        settings = self._reported(name, length, passage).settings
        values = self.folder.measurement(settings).values if self.folder.has_measurement(settings) else None
        return values if isinstance(values, LossValues) else None

    def _cells(self, names: list[str]) -> Iterator[tuple[str, int]]:
        """Each method with each length at which its loss is measured."""
        plan = self.plan
        if "loss" not in plan.options.measure:
            return
        for name, length in product(dict.fromkeys([*names, "truncate"]), self.lengths):
            # An extension is judged by its loss at the trained length and at the longest.
            is_idle = name not in BASELINES and plan.reference < length < plan.longest
            if not (is_idle and plan.saves_passes):
                yield name, length

    def _split(self, length: int) -> tuple[list[Passage], list[Passage]]:
        passages = self.plan.passages
        if self.plan.saves_passes and length > self.plan.reference:
            return passages[:_FIRST_PASSAGES], passages[_FIRST_PASSAGES:]
        return passages, []

    def _collapses(self, name: str, length: int) -> bool:
        if name == "truncate":  # every method's gain is taken against it
            return False
        usual = self._stored_losses("stock", self.plan.reference)
        first = self._stored_losses(name, length)
        if not (usual and first):
            return name == "stock"  # a guess, for the estimate of time
        return min(first) > max(usual) + _COLLAPSE

    def _stored_losses(self, name: str, length: int) -> list[float]:
        found = (self.stored(name, length, passage) for passage in self._split(length)[0])
        return [values.comparable_loss for values in found if values is not None]

    def _reported(self, name: str, length: int, passage: Passage) -> PlannedMeasurement:
        by_position = length == self._longest_in_range and not self.in_effect(name, length).truncation()
        return self.measurement("loss", name, length, passage, by_position)

    def measurement(
        self, kind: LossKind, name: str, length: int, passage: Passage, by_position: bool = False
    ) -> PlannedMeasurement:
        method, seen = self.cheapest_equivalent(name, length)
        targets = self.plan.targets
        settings = settings_of(
            "loss", method, length=seen, passage=passage.digest, targets=targets, by_position=by_position
        )
        scored = targets + min(seen, 1000) if by_position else targets
        run = partial(passage_loss, self.predictor(method), passage, self.plan.bos, seen, targets, by_position)
        return PlannedMeasurement(Placement(kind, name, length), settings, self.flops(method, seen, scored), run)


def passage_loss(
    predictor: HFPredictor, passage: Passage, bos: list[int], length: int, targets: int, by_position: bool = False
) -> LossValues:
    """Measure the loss on a passage's last `targets` tokens, in an input of `length` tokens."""
    tokens = truncated(predictor.method, passage.as_input(bos, length))
    positions = np.arange(1, len(tokens))
    # The loss by position is sampled, since the output layer can cost more than the rest of the model.
    stride = np.maximum(2 ** np.log2(positions).astype(int) // _SAMPLED_PER_OCTAVE, 1)
    sampled = by_position & (positions % stride == 0)
    losses, _ = predict(predictor, tokens, sampled | (positions > len(positions) - targets))
    return LossValues(
        loss=float(losses[-targets:].mean()),
        bytes=int(passage.widths[-targets:].sum()),
        positions=bin_positions(losses * sampled, sampled),
        targets=losses[-targets:].round(4).tolist(),
    )
