"""Screens the methods, measures the best few in full, and stores each measurement as it comes."""

import math
from dataclasses import replace
from statistics import fmean

import torch

from lengthgen.errors import InputError, OutOfRangeError
from lengthgen.probe.choice import Standing, choose, ranked
from lengthgen.probe.cost import measure_cost
from lengthgen.probe.plan import BASELINES, ProbePlan
from lengthgen.probe.recall import Telling, find_telling
from lengthgen.probe.recall_schedule import RecallSchedule
from lengthgen.probe.results import ProbeResult
from lengthgen.probe.schedule import PlannedMeasurement, ProbeSchedule
from lengthgen.store.probe_folder import ProbeFolder
from lengthgen.store.probe_records import Answer, LossValues, Measurement, OutOfRange, RecallValues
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
        self.recall = RecallSchedule(plan, self.schedule)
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
            if key := next((key for key, old in stored["config"].items() if wanted["config"].get(key, old) != old), ""):
                raise InputError(
                    f"{self.folder.path} holds a probe of a model with another {key}. Choose another --out."
                )
        for note in self.plan.notes:
            self.listener.notice(note)
        controls = self.recall.controls()
        telling = None if self._missing(controls) else self._telling(controls)
        screening = self._screening(telling)
        ranking = None if self._missing(screening) else self._rank(screening)
        work = controls + screening + self._in_full(self._finalists(ranking), telling)
        if missing := self._missing(work):
            self._time_a_pass()
        stored_count = len({self.folder.measurement_file(item.settings) for item in work}) - len(missing)
        self.listener.begin(self._seconds(sum(item.flops for item in missing)), stored_count)

    def run(self) -> None:
        manifest = replace(self.plan.manifest(), short=self.recall.short or None)
        if self.folder.manifest_file.exists():
            manifest = replace(manifest, device=self.folder.manifest().device)
        else:
            self.folder.write_manifest(manifest)
        controls, guessed = self.recall.controls(), self._finalists(None)
        self._measure(controls, later=self._screening(None) + self._in_full(guessed, None))
        screening = self._screening(telling := self._telling(controls))
        self._measure(screening, later=self._in_full(guessed, telling))
        names = self._finalists(self._rank(screening))
        self._measure(work := self._in_full(names, telling), later=[])
        results = [dump_record(item.place) | self._read(item).dump() for item in controls + screening + work]
        probe = ProbeResult(manifest := replace(manifest, shown=names, results=results), self.folder.manifest_file)
        self.folder.write_manifest(replace(manifest, chosen=choose(probe)))

    def _screening(self, telling: Telling | None) -> list[PlannedMeasurement]:
        return self.schedule.screening() + self.recall.screening(telling)

    def _in_full(self, names: list[str], telling: Telling | None) -> list[PlannedMeasurement]:
        return self.schedule.in_full(names) + self.recall.in_full(names, telling)

    def _answers(self, work: list[PlannedMeasurement], measure: str, method: str) -> list[Answer]:
        found = (
            self._read(item).values for item in work if (item.place.measure, item.place.method) == (measure, method)
        )
        return [answer for values in found if isinstance(values, RecallValues) for answer in values.answers]

    def _telling(self, controls: list[PlannedMeasurement]) -> Telling:
        return find_telling(*(self._answers(controls, measure, "stock") for measure in ("short", "unaided")))

    def _rank(self, screening: list[PlannedMeasurement]) -> list[str]:
        losses: dict[str, list[float]] = {name: [] for name in self.plan.candidates}
        for item in (item for item in screening if item.place.measure == "screening"):
            values = self._read(item).values
            losses[item.place.method].append(values.comparable_loss if isinstance(values, LossValues) else math.inf)
        # Of two that tie, the one that leaves short inputs alone comes first.
        shortest, methods, standings = self.plan.lengths[0], self.plan.methods, {}
        for name in sorted(losses, key=lambda name: not methods[name].for_input(shortest).leaves_alone(shortest)):
            scores = [answer.score for answer in self._answers(screening, "screened_recall", name)]
            standings[name] = Standing(fmean(losses[name] or [0]), fmean(scores or [0]))
        return ranked(standings)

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
            values = self._read(item).values
        except (FileNotFoundError, InputError):  # a damaged one is measured again
            return False
        # So is a loss that lacks those of its targets, which the key tokens need.
        return item.place.measure != "loss" or not isinstance(values, LossValues) or bool(values.targets)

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
