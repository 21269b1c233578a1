"""A finished probe's stored results, and the comparisons that the report makes."""

import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import compress
from pathlib import Path
from statistics import fmean
from typing import NamedTuple, TypeVar

from lengthgen.errors import InputError
from lengthgen.stats import Interval, mean_interval
from lengthgen.store.probe_records import (
    Answer,
    Cost,
    KeyTokens,
    LossValues,
    Measurement,
    OutOfRange,
    PassKeyValues,
    Placement,
    ProbeManifest,
    RecallValues,
)
from lengthgen.store.records import load_record
from lengthgen.store.run_records import DiagnosisRecord, PositionBin

T = TypeVar("T")
STABLE_WITHIN = 0.1
"""Nats above the best loss at any shorter length."""


class PassKeyAnswer(NamedTuple):
    """The outcome of one question about a needle."""

    task: str
    trial: int
    depth: int
    right: bool
    with_needle: float
    without_needle: float
    """Log-probabilities of the answer."""

    @property
    def gain(self) -> float:
        return self.with_needle - self.without_needle


class ProbeResult:
    """Looks up a finished probe's measurements by measure, method and length."""

    def __init__(self, record: ProbeManifest, file: Path) -> None:
        if record.results is None:
            raise InputError(f"the probe in {file.parent} has not finished. Run its command again to go on.")
        self.record = record
        self.methods = record.shown
        self.extensions = [name for name in record.shown if name not in ("stock", "truncate")]
        self.lengths = record.lengths
        self.longest = record.lengths[-1]
        self.trained = record.trained
        self.reference = record.reference
        self.out_of_range: dict[tuple[str, int], str] = {}
        self._found: dict[tuple[str, str, int], list[tuple[Placement, Measurement]]] = {}
        for table in record.results:
            place = load_record(Placement, table, file)
            found = Measurement.load(table, file)
            if isinstance(found.values, OutOfRange):
                self.out_of_range[place.method, place.length] = found.values.out_of_range
            else:
                self._found.setdefault((place.measure, place.method, place.length), []).append((place, found))

    def placed(self, kind: type[T], measure: str, method: str, length: int | None = None) -> list[tuple[Placement, T]]:
        """What a measure found on each input, at one length or at all. `kind` is the class of the measure's values."""
        lengths = self.lengths_of(measure) if length is None else [length]
        found = [each for length in lengths for each in self._found.get((measure, method, length), [])]
        return [(place, each.values) for place, each in found if isinstance(each.values, kind)]

    def values(self, kind: type[T], measure: str, method: str, length: int | None = None) -> list[T]:
        return [values for _, values in self.placed(kind, measure, method, length)]

    def costs(self, measure: str, method: str, length: int) -> list[Cost]:
        return [each.cost for _, each in self._found.get((measure, method, length), [])]

    def devices(self) -> list[str]:
        """The devices that took the measurements. A probe that was resumed may have several."""
        return list(dict.fromkeys(each.cost.device for found in self._found.values() for _, each in found))

    def lengths_of(self, measure: str) -> list[int]:
        return sorted({length for kind, _, length in self._found if kind == measure})

    def diagnoses(self, method: str) -> list[tuple[int, DiagnosisRecord]]:
        """Each of a method's diagnoses with its length, the longest last."""
        return [(place.length, found) for place, found in self.placed(DiagnosisRecord, "diagnosis", method)]

    def losses(self, method: str, length: int, measure: str = "loss") -> list[float]:
        """The loss on each passage."""
        return [found.comparable_loss for found in self.values(LossValues, measure, method, length)]

    def loss(self, method: str, length: int, measure: str = "loss") -> float | None:
        losses = self.losses(method, length, measure)
        return fmean(losses) if losses else None

    def stable_length(self, method: str) -> int | None:
        """The longest length up to which the loss stays near its best."""
        best = math.inf
        stable = None
        for length in self.lengths_of("loss"):
            loss = self.loss(method, length)
            if loss is None or math.isinf(loss) or loss > best + STABLE_WITHIN:
                break
            best = min(best, loss)
            stable = length
        return stable

    def saving(self, new: tuple[str, int], old: tuple[str, int]) -> Interval | None:
        """How much lower the loss is under `new` than under `old`, paired by passage."""
        after = self.losses(*new)
        before = self.losses(*old)
        if not (after and before and all(map(math.isfinite, after + before))):
            return None
        return mean_interval([a - b for a, b in zip(before, after, strict=True)])

    def gain(self, method: str, length: int) -> Interval | None:
        """How much lower a method's loss is than truncation's."""
        return self.saving((method, length), ("truncate", length))

    def short_cost(self, method: str) -> Interval | None:
        """How much a method adds to the loss on inputs of the trained length."""
        return self.saving(("stock", self.reference), (method, self.reference))

    def positions(self, method: str) -> tuple[int, list[PositionBin]]:
        """The length of the input that has a loss by position, and its bins, averaged over passages."""
        for length in reversed(self.lengths_of("loss")):
            curves = [found.positions for found in self.values(LossValues, "loss", method, length) if found.positions]
            if curves:
                return length, [
                    replace(same[0], loss=fmean(part.loss for part in same), tokens=sum(part.tokens for part in same))
                    for same in zip(*curves, strict=True)
                ]
        return 0, []

    def key_tokens(self) -> list[list[bool]]:
        """For each passage, which of its targets are key."""
        return [found.is_key for found in self.values(KeyTokens, "key_tokens", "stock")]

    def key_losses(self, method: str, length: int) -> list[float]:
        """The loss on each key token."""
        passages = zip(self.values(LossValues, "loss", method, length), self.key_tokens(), strict=False)
        return [loss for found, is_key in passages for loss in compress(found.targets, is_key)]

    def placed_answers(self, measure: str, method: str, length: int | None = None) -> list[tuple[Placement, Answer]]:
        """The decoded answers of one measure of recall, at one length or at all."""
        found = self.placed(RecallValues, measure, method, length)
        return [(place, answer) for place, values in found for answer in values.answers]

    def answers(self, measure: str, method: str, length: int | None = None) -> list[Answer]:
        return [answer for _, answer in self.placed_answers(measure, method, length)]

    def pass_keys(self, method: str, length: int) -> Iterator[PassKeyAnswer]:
        """Yield the answer to each question about a needle, beside the answer to its control."""
        asked = self.placed(PassKeyValues, "retrieval", method, length)
        controls = self.values(PassKeyValues, "control", method, length)
        for (place, found), control in zip(asked, controls, strict=True):
            for row in zip(place.depths, found.right, found.log_probability, control.log_probability, strict=True):
                yield PassKeyAnswer(place.task, place.trial or 0, *row)
