"""Measures the loss on the last tokens of a passage, as the context before them grows."""

from collections.abc import Iterator
from functools import partial
from itertools import product

import numpy as np

from lengthgen.evaluation.perplexity import bin_positions
from lengthgen.pretrained.predictor import HFPredictor
from lengthgen.probe.measures.base import Measure, PlannedMeasurement, predict, settings_of, truncated
from lengthgen.probe.passages import Passage
from lengthgen.store.probe_folder import LossKind, LossValues, Placement

_SAMPLED_PER_OCTAVE = 128


class LossMeasure(Measure):
    """The loss of every extension on the screening's passages, and of the finalists at every length."""

    def screening(self) -> Iterator[PlannedMeasurement]:
        for name, passage in product(self.plan.extensions, self.plan.screening_passages):
            yield self.measurement("screening", name, self.plan.longest, passage)

    def in_full(self, names: list[str]) -> Iterator[PlannedMeasurement]:
        plan = self.plan
        if "loss" not in plan.options.measure:
            return
        lengths = sorted({*plan.lengths, plan.reference})
        in_range = [length for length in lengths if not plan.table_rows or length <= plan.table_rows]
        longest_in_range = max(in_range, default=lengths[0])
        for name, length, passage in product(dict.fromkeys([*names, "truncate"]), lengths, plan.passages):
            by_position = length == longest_in_range and name != "truncate"
            yield self.measurement("loss", name, length, passage, by_position)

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
