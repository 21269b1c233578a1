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
from lengthgen.store.probe_folder import ProbeFolder
from lengthgen.store.probe_records import (
    Answer,
    Cost,
    KeyTokens,
    LossValues,
    Measurement,
    OutOfRange,
    Placement,
    ProbeManifest,
    RecallValues,
    RetrievalValues,
)
from lengthgen.store.records import load_record
from lengthgen.store.run_records import DiagnosisRecord, PositionBin


class RetrievalAnswer(NamedTuple):
    """The outcome of one retrieval question."""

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


T = TypeVar("T")


class ProbeResult:
    """Reads a finished probe, and looks its measurements up by measure, method and length."""

    def __init__(self, record: ProbeManifest, file: Path) -> None:
        self.record = record
        if record.results is None:
            raise InputError(f"the probe in {file.parent} has not finished. Run its command again to go on.")
        self.methods, self.lengths = record.shown, record.lengths
        self.trained, self.reference = record.trained, record.reference
        self._found: dict[tuple[str, str, int], list[tuple[Placement, Measurement]]] = {}
        self.out_of_range: dict[tuple[str, int], str] = {}
        for table in record.results:
            place, found = load_record(Placement, table, file), Measurement.load(table, file)
            found.cost.device = found.cost.device or record.device
            if isinstance(found.values, OutOfRange):
                self.out_of_range[place.method, place.length] = found.values.out_of_range
            else:
                self._found.setdefault((place.measure, place.method, place.length), []).append((place, found))

    @staticmethod
    def read(folder: ProbeFolder) -> "ProbeResult":
        return ProbeResult(folder.manifest(), folder.manifest_file)

    def values(self, kind: type[T], measure: str, method: str, length: int) -> list[T]:
        """What a measure found on each of its inputs. `kind` is the class of that measure's values."""
        found = self._found.get((measure, method, length), [])
        return [each.values for _, each in found if isinstance(each.values, kind)]

    def costs(self, measure: str, method: str, length: int) -> list[Cost]:
        return [each.cost for _, each in self._found.get((measure, method, length), [])]

    def devices(self) -> list[str]:
        """The devices that took the measurements. A probe that was resumed may have several."""
        return list(dict.fromkeys(each.cost.device for found in self._found.values() for _, each in found))

    def lengths_of(self, measure: str) -> list[int]:
        return sorted({length for kind, _, length in self._found if kind == measure})

    def diagnoses(self, method: str) -> list[tuple[int, DiagnosisRecord]]:
        """Each of a method's diagnoses with its length, the longest last."""
        lengths = self.lengths_of("diagnosis")
        return [(n, found) for n in lengths for found in self.values(DiagnosisRecord, "diagnosis", method, n)]

    def losses(self, method: str, length: int, measure: str = "loss") -> list[float]:
        """The loss on each passage."""
        return [found.comparable_loss for found in self.values(LossValues, measure, method, length)]

    def loss(self, method: str, length: int, measure: str = "loss") -> float | None:
        return fmean(found) if (found := self.losses(method, length, measure)) else None

    def key_tokens(self) -> list[list[bool]]:
        """For each passage, which of its targets are key."""
        lengths = self.lengths_of("key_tokens")
        return [found.is_key for n in lengths for found in self.values(KeyTokens, "key_tokens", "stock", n)]

    def key_losses(self, method: str, length: int) -> list[float]:
        """The loss on each key token."""
        passages = zip(self.values(LossValues, "loss", method, length), self.key_tokens(), strict=False)
        return [loss for found, is_key in passages for loss in compress(found.targets, is_key)]

    def placed_replies(self, measure: str, method: str, length: int | None = None) -> list[tuple[Placement, Answer]]:
        """The answers of one measure of recall, at one length or at all."""
        found = (
            each
            for n in self.lengths_of(measure)
            if length in (None, n)
            for each in self._found.get((measure, method, n), [])
        )
        return [
            (place, answer)
            for place, each in found
            if isinstance(each.values, RecallValues)
            for answer in each.values.answers
        ]

    def replies(self, measure: str, method: str, length: int | None = None) -> list[Answer]:
        return [answer for _, answer in self.placed_replies(measure, method, length)]

    def saving(self, new: tuple[str, int], old: tuple[str, int]) -> Interval | None:
        """How much lower the loss is under `new` than under `old`, paired by passage."""
        after, before = self.losses(*new), self.losses(*old)
        if not (after and before and all(map(math.isfinite, after + before))):
            return None
        return mean_interval([a - b for a, b in zip(before, after, strict=True)])

    def gain(self, method: str, length: int) -> Interval | None:
        """How much lower a method's loss is than truncation's."""
        return self.saving((method, length), ("truncate", length))

    def short_cost(self, method: str) -> Interval | None:
        """How much a method adds to the loss on inputs of the trained length."""
        return self.saving(("stock", self.reference), (method, self.reference))

    def answers(self, method: str, length: int) -> Iterator[RetrievalAnswer]:
        """Yield the answer to each retrieval question, beside that to its control."""
        places = [place for place, _ in self._found.get(("retrieval", method, length), [])]
        asked, controls = (self.values(RetrievalValues, name, method, length) for name in ("retrieval", "control"))
        for place, found, control in zip(places, asked, controls, strict=True):
            columns = (place.depths, found.right, found.log_probability, control.log_probability)
            yield from (RetrievalAnswer(place.task, place.trial or 0, *row) for row in zip(*columns, strict=True))

    def positions(self, method: str) -> tuple[int, list[PositionBin]]:
        """The length of the input that has a loss by position, and its bins, averaged over passages."""
        for length in reversed(self.lengths_of("loss")):
            if curves := [
                found.positions for found in self.values(LossValues, "loss", method, length) if found.positions
            ]:
                return length, [
                    replace(same[0], loss=fmean(part.loss for part in same), tokens=sum(part.tokens for part in same))
                    for same in zip(*curves, strict=True)
                ]
        return 0, []
