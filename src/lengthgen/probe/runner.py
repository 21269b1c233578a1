"""Screens the methods, measures the best few in full, and stores each measurement as it comes."""

import math
from dataclasses import replace
from statistics import fmean

import torch

from lengthgen.errors import InputError, OutOfRangeError
from lengthgen.probe.cost import measure_cost
from lengthgen.probe.plan import BASELINES, ProbePlan
from lengthgen.probe.schedule import PlannedMeasurement, ProbeSchedule
from lengthgen.store.folders import ProbeFolder
from lengthgen.store.probe_records import LossValues, Measurement, OutOfRange
from lengthgen.store.records import dump_record

_FINALISTS = 3
_TIMED_TOKENS = 1024
_PARTS = {"weights": "another model", "dtype": "another dtype", "corpus": "other text"}


class ProbeListener:
    """Receives a probe's progress. This base class ignores all of it."""

    def notice(self, text: str) -> None:
        pass

    def begin(self, seconds: float, stored: int) -> None:
        """Learn how long the probe should take, and how many measurements are stored already."""

    def update(self, text: str, share: float, seconds_left: float) -> None:
        pass


class ProbeRunner:
    """Takes the measurements that a probe's folder lacks, and ranks the methods."""

    def __init__(self, plan: ProbePlan, folder: ProbeFolder, listener: ProbeListener) -> None:
        self.plan, self.folder, self.listener = plan, folder, listener
        self.schedule = ProbeSchedule(plan)
        self._flops_done = self._seconds_done = 0.0
        self._pace = (0.0, 1.0)
        """Seconds and flops of a trial pass, which the estimate starts from."""

    def prepare(self) -> None:
        """Check the folder and estimate the time. Nothing is written."""
        self.folder.refuse_if_foreign()
        if self.folder.manifest_file.exists():
            stored, wanted = vars(self.folder.manifest().identity), vars(self.plan.identity)
            if part := next((part for part in _PARTS if stored[part] != wanted[part]), None):
                raise InputError(f"{self.folder.path} holds a probe of {_PARTS[part]}. Choose another --out.")
        for note in self.plan.notes:
            self.listener.notice(note)
        screening = self.schedule.screening()
        ranking = self._rank(screening) if not self._missing(screening) else None
        work = screening + self.schedule.in_full(self._finalists(ranking))
        if missing := self._missing(work):
            self._time_a_pass()
        stored_count = len({self.folder.measurement_file(item.settings) for item in work}) - len(missing)
        self.listener.begin(self._seconds(sum(item.flops for item in missing)), stored_count)

    def run(self) -> None:
        if not self.folder.manifest_file.exists():
            self.folder.write_manifest(self.plan.manifest())
        screening = self.schedule.screening()
        self._measure(screening, later=self.schedule.in_full(self._finalists(None)))
        ranking = self._rank(screening)
        names = self._finalists(ranking)
        self._measure(work := self.schedule.in_full(names), later=[])
        results = [dump_record(item.place) | self._read(item).dump() for item in screening + work]
        chosen = next(iter(ranking), None) if screening or len(ranking) == 1 else None
        self.folder.write_manifest(replace(self.plan.manifest(), shown=names, chosen=chosen, results=results))

    def _rank(self, screening: list[PlannedMeasurement]) -> list[str]:
        losses: dict[str, list[float]] = {name: [] for name in self.plan.candidates}
        for item in screening:
            values = self._read(item).values
            losses[item.place.method].append(values.comparable_loss if isinstance(values, LossValues) else math.inf)
        # Of two that tie, the one that leaves short inputs alone comes first.
        shortest, methods = self.plan.lengths[0], self.plan.methods
        changes = {name: not methods[name].for_input(shortest).leaves_alone(shortest) for name in losses}
        return sorted(losses, key=lambda name: (round(fmean(losses[name] or [0]), 5), changes[name]))

    def _finalists(self, ranking: list[str] | None) -> list[str]:
        """Pick the best few methods, with at least one that sees the whole input. With no ranking yet, guess."""
        plan, shown = self.plan, self.plan.shown()
        if plan.options.methods is not None or not plan.screened:
            return shown
        ranking = ranking or sorted(plan.candidates, key=lambda name: plan.methods[name].sees_all)[3:] or shown
        far = [name for name in ranking if plan.methods[name].sees_all][:1]
        best = list(dict.fromkeys(ranking[:1] + far + ranking))[:_FINALISTS]
        return [name for name in shown if name in (*BASELINES, *best)]

    def _read(self, item: PlannedMeasurement) -> Measurement:
        return self.folder.measurement(item.settings)

    def _missing(self, work: list[PlannedMeasurement]) -> list[PlannedMeasurement]:
        distinct = {self.folder.measurement_file(item.settings): item for item in reversed(work)}
        return [item for file, item in reversed(distinct.items()) if not self._is_stored(item)]

    def _is_stored(self, item: PlannedMeasurement) -> bool:
        try:
            self._read(item)
        except (FileNotFoundError, InputError):  # a damaged one is measured again
            return False
        return True

    def _time_a_pass(self) -> None:
        length = min(max(_TIMED_TOKENS, self.plan.scorer.targets), self.plan.reference)
        trial = self.schedule.loss("loss", "stock", length, self.plan.passages[0])
        for _ in range(2):  # the first warms up
            with measure_cost(torch.device(self.plan.device)) as cost:
                trial.run()
        self._pace = (cost.seconds, trial.flops)

    def _seconds(self, flops: float) -> float:
        return flops * (self._pace[0] + self._seconds_done) / (self._pace[1] + self._flops_done)

    def _measure(self, work: list[PlannedMeasurement], later: list[PlannedMeasurement]) -> None:
        work = self._missing(work)
        left = sum(item.flops for item in work + self._missing(later))
        for item in work:
            text = "{measure}: {method} at {length:,}".format(**vars(item.place))
            self.listener.update(text, self._flops_done / max(self._flops_done + left, 1), self._seconds(left))
            with measure_cost(torch.device(self.plan.device)) as cost:
                try:
                    values = item.run()
                except OutOfRangeError as error:
                    values = OutOfRange(str(error))
                except (MemoryError, RuntimeError) as error:
                    if isinstance(error, RuntimeError) and "memory" not in str(error).lower():
                        raise
                    raise InputError(f"out of memory ({text}). Test shorter lengths, or use --dtype bf16.") from None
            self.folder.write_measurement(item.settings, Measurement(values, cost))
            self._flops_done, self._seconds_done = self._flops_done + item.flops, self._seconds_done + cost.seconds
            left -= item.flops
