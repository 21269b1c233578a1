"""Measures the receptive field and the resolution of attention."""

from collections.abc import Iterator
from functools import partial
from itertools import product

import numpy as np

from lengthgen.diagnostics.diagnosis import diagnose
from lengthgen.errors import InputError
from lengthgen.pretrained.methods import ExtensionMethod
from lengthgen.pretrained.model_info import UnsupportedError
from lengthgen.probe.measures.base import Measure, PlannedMeasurement, attended_pairs, settings_of, truncated
from lengthgen.probe.plan import ProbePlan
from lengthgen.store.probe_folder import Placement
from lengthgen.store.run_records import DiagnosisRecord
from lengthgen.tasks import Sequences

_PASSAGES = 2
# Rough costs, for the estimate of time alone.
_PASSES_PER_GRADIENT = 5
_FLOPS_PER_OBSERVED_SCORE = 1500


class DiagnosisMeasure(Measure):
    """The diagnosis of each finalist."""

    def __init__(self, plan: ProbePlan) -> None:
        super().__init__(plan)
        self.passages = plan.passages[:_PASSAGES]
        self.lengths = self._choose_lengths()

    def _choose_lengths(self) -> list[int]:
        """Choose the lengths to diagnose. Beside other measures that is only one, since each costs many passes."""
        plan = self.plan
        if plan.options.quick or "diagnostics" not in plan.options.measure:
            return []
        is_only_measure = plan.options.measure == ["diagnostics"]
        try:
            _ = plan.check.scores  # reading it runs the check
        except UnsupportedError as error:
            if is_only_measure:
                raise InputError(f"{plan.options.model} cannot be diagnosed: {error}") from error
            plan.notes.append(f"no diagnostics: {error}")
            return []
        if is_only_measure:
            return plan.lengths
        return [min((length for length in plan.lengths if length > plan.trained), default=plan.longest)]

    def in_full(self, names: list[str]) -> Iterator[PlannedMeasurement]:
        config = self.plan.config
        digests = [passage.digest for passage in self.passages]
        for name, length in product(names, self.lengths):
            method, seen = self.cheapest_equivalent(name, length)
            settings = settings_of("diagnosis", method, length=seen, passages=digests)
            scores = attended_pairs(method, seen) * config.num_hidden_layers * config.num_attention_heads
            gradients = self.flops(method, seen) * _PASSES_PER_GRADIENT * len(self.passages)
            flops = gradients + scores * _FLOPS_PER_OBSERVED_SCORE
            run = partial(self._diagnose, method, seen)
            yield PlannedMeasurement(Placement("diagnosis", name, length), settings, flops, run)

    def _diagnose(self, method: ExtensionMethod, length: int) -> DiagnosisRecord:
        tokens = np.stack([truncated(method, passage.as_input(self.plan.bos, length)) for passage in self.passages])
        everywhere = np.ones_like(tokens, bool)
        diagnosis = diagnose(self.predictor(method), Sequences(tokens, everywhere, everywhere), observed=1)
        return DiagnosisRecord(**diagnosis.dump(method.trained))
