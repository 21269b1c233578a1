"""A study's stored results, and the verdict on each run and method."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from statistics import median

from lengthgen import stats
from lengthgen.errors import InputError, suggest
from lengthgen.metrics import METRICS, describe_metric, is_metric
from lengthgen.store.folders import StudyFolder
from lengthgen.store.method_names import MethodNames
from lengthgen.store.run_folder import RunFolder
from lengthgen.store.run_records import LengthScores, LogEntry, RunScores, RunStatus
from lengthgen.store.study_records import MethodRecord

NEVER_LEARNED, GENERALIZES, BREAKS, OUT_OF_RANGE = "never learned", "generalizes", "breaks", "out of range"
LEARNED, DIVERGED, FAILED, UNFINISHED = "learned", "diverged", "failed", "unfinished"
OUTCOMES = (GENERALIZES, LEARNED, BREAKS, OUT_OF_RANGE, NEVER_LEARNED, DIVERGED, FAILED, UNFINISHED)
_BETTER_THAN_UNIGRAMS = 0.9
"""A language model has learned if its perplexity is below this share of the token frequencies'."""


@dataclass
class RunResult:
    """One run's status and scores under one method."""

    init_seed: int
    data_seed: int
    folder: RunFolder
    status: RunStatus
    scores: RunScores

    @property
    def label(self) -> str:
        same = self.init_seed == self.data_seed
        return f"seed {self.init_seed}" if same else f"init {self.init_seed}, data {self.data_seed}"

    @property
    def diverged(self) -> bool:
        return self.status.state == "diverged"

    @cached_property
    def log(self) -> list[LogEntry]:
        return self.folder.log()

    def cell(self, length: int, second: int | None = None) -> LengthScores | None:
        return self.scores.cells.get((length, second))


class MethodResult:
    """One method's runs, with the verdict on each.

    Diverged runs count, as the worst possible. Failed and unfinished ones say nothing, and are left out.
    """

    def __init__(self, name: str, record: MethodRecord, runs: list[RunResult]) -> None:
        self.name, self.record, self.runs = name, record, runs
        self.metric = record.metric
        self.bounded = METRICS[self.metric].bounded
        self.train_length = record.train_length
        self._planned = planned = set(record.sizes)
        self.counted = [run for run in runs if run.diverged or all(size in run.scores.cells for size in planned)]
        scored = [set(run.scores.cells) for run in self.counted if not run.diverged]
        shared = set.intersection(*scored) if scored else planned
        self.lengths: list[int] = sorted(length for length, second in shared if second is None)
        """The lengths that every counted run has. Verdicts use no others."""
        self.all_lengths = sorted({*self.lengths, *(n for run in runs for n, second in run.scores.cells if not second)})

    @property
    def names(self) -> list[str]:
        """Every name that picks it."""
        return MethodNames(self.name, self.record.swept_from or self.name, self.record.suite).picking()

    def can_be_paired(self, other: "MethodResult") -> bool:
        return self.record.suite == other.record.suite and self.record.has_same_task(other.record)

    def value(self, run: RunResult, length: int, metric: str | None = None, second: int | None = None) -> float | None:
        metric = metric or self.metric
        if run.diverged and is_metric(metric) and (metric == self.metric or self.has(metric)):
            tested = (length, second) in self._planned or (second is None and length in self.all_lengths)
            return describe_metric(metric).worst if tested else None
        cell = run.cell(length, second)
        return None if cell is None else cell.metrics.get(metric)

    def values(self, length: int, metric: str | None = None, second: int | None = None) -> list[float]:
        return [v for run in self.counted if (v := self.value(run, length, metric, second)) is not None]

    def median(self, length: int, metric: str | None = None, second: int | None = None) -> float | None:
        return median(values) if (values := self.values(length, metric, second)) else None

    @cached_property
    def measured(self) -> set[str]:
        """The names of all that some run has a value of."""
        return {name for run in self.runs for cell in run.scores.cells.values() for name in cell.metrics}

    def has(self, metric: str) -> bool:
        return metric in self.measured

    def out_of_range(self, length: int) -> str | None:
        return next((cell.out_of_range for run in self.runs if (cell := run.cell(length)) and cell.out_of_range), None)

    def merit(self, run: RunResult, length: int) -> float:
        """By how much a run passes: its exact match over the threshold, or its room under the tolerance."""
        value, threshold = self.value(run, length), self.record.threshold
        if value is None:
            return -math.inf
        if self.bounded:
            return 1.0 if value == 1 == threshold else value - threshold
        cell, trained = run.cell(self.train_length), self.value(run, self.train_length)
        if cell is None or trained is None or not trained < _BETTER_THAN_UNIGRAMS * (cell.baseline or math.inf):
            return -math.inf
        return math.nextafter(1 + self.record.tolerance, math.inf) - value / trained

    def reach(self, runs: list[RunResult]) -> int | None:
        """The largest tested length up to which the median of these runs passes, from the training length on."""
        lengths = [length for length in self.lengths if length >= self.train_length]
        passed = [bool(runs) and median(self.merit(run, length) for run in runs) > 0 for length in lengths]
        return stats.last_passing(lengths, passed)

    @property
    def generalizable_length(self) -> int | None:
        return self.reach(self.counted)

    def generalizing(self, length: int) -> int:
        """How many runs pass at this length and at every shorter one."""
        return sum((self.reach([run]) or 0) >= length for run in self.counted)

    def outcome(self, run: RunResult) -> str:
        if run.diverged:
            return DIVERGED
        if not any(run is counted for counted in self.counted):
            return FAILED if run.status.state == "failed" else UNFINISHED
        if (reach := self.reach([run])) is None:
            return NEVER_LEARNED
        if reach == self.lengths[-1]:
            return GENERALIZES if reach > self.train_length else LEARNED
        return OUT_OF_RANGE if self.out_of_range(self.lengths[self.lengths.index(reach) + 1]) else BREAKS

    def ranked(self) -> list[RunResult]:
        """The runs from worst to best, by their mean score past the training length. Nothing is selected on this."""
        longer = [length for length in self.lengths if length > self.train_length] or self.lengths
        sign = 1 if self.bounded else -1
        return sorted(self.counted, key=lambda run: sign * sum(self.value(run, length) or 0 for length in longer))


@dataclass
class StudyResult:
    """The results of all methods of a study."""

    name: str
    methods: list[MethodResult]
    awaited: list[str] = field(default_factory=list)
    """The methods whose trials have not yet chosen their settings."""
    baseline: str | None = None
    """The method that the others are compared with, if the reader has named one. In a suite, each task has its own."""
    hidden: list[str] = field(default_factory=list)
    """The study's methods that the reader has left out."""

    def narrowed(self, names: Sequence[str] | None, baseline: str | None) -> "StudyResult":
        """Keep the named methods in that order, and the baseline. A name picks as it does for `run`."""
        known: dict[str, list[MethodResult]] = {}
        for method in self.methods:
            for name in method.names:
                known.setdefault(name, []).append(method)
        for name in [*([] if names is None else names or [""]), *([] if baseline is None else [baseline])]:
            if name not in known:
                raise InputError(f'the study has no method "{name}". {suggest(name, known)}')
        base = [] if baseline is None else known[baseline]
        if len(base) > len({method.record.suite for method in base}) or (base and base[0].record.suite == baseline):
            what = "a task of the suite" if base[0].record.suite == baseline else "a sweep"
            raise InputError(
                f'"{baseline}" is {what}. Name one of its methods, such as "{base[0].name}".', "--baseline"
            )
        chosen = self.methods if names is None else [method for name in names for method in known[name]]
        base = [method for method in base if method.record.suite in {each.record.suite for each in chosen}] or base
        kept = list(dict.fromkeys([*(method for method in base if method not in chosen), *chosen]))
        hidden = [method.name for method in self.methods if method not in kept]
        return replace(self, methods=kept, baseline=baseline, hidden=hidden)

    def groups(self) -> list[list[MethodResult]]:
        """Group the methods whose scores can share an axis and a table."""
        groups: list[list[MethodResult]] = []
        for method in self.methods:
            if (group := next((group for group in groups if _are_alike(group[0], method)), None)) is None:
                groups.append(group := [])
            group.append(method)
        return groups

    def notes(self) -> list[str]:
        """What a reader must know about the study as a whole before trusting its tables."""
        firsts = [group[0] for group in self.groups() if group[0].metric == "perplexity"]
        on_text = [a.name for a in firsts if any(a is not b and a.record.suite == b.record.suite for b in firsts)]
        notes = [
            f"{' and '.join(on_text)} are scored on different targets, so their tables are apart. To compare methods "
            "on one corpus, give them the same [eval] keys, eval.targets included, and run them all."
        ] * bool(on_text)
        if self.awaited:
            notes.append(
                f"The trials of {', '.join(self.awaited)} have not yet chosen their settings. `lengthgen status` "
                "shows them; if none is queued or running, run the study again."
            )
        bases = [method for method in self.methods if self.baseline in method.names]
        if bases and (apart := [each.name for each in self.methods if not any(map(each.can_be_paired, bases))]):
            notes.append(f"{', '.join(apart)} cannot be compared with {self.baseline}, which has other tests.")
        for method in self.methods:
            if broken := [cell.length for run in method.runs for cell in run.scores.cells.values() if cell.not_finite]:
                notes.append(
                    f"{method.name} gave NaN or infinite outputs at length {min(broken):,}, which count as the worst "
                    "score. That is a fault of arithmetic, and says nothing about what it has learned."
                )
            for run in method.runs:
                if not run.scores.cells and (file := run.folder.scores_file(method.record.settings)).exists():
                    notes += [
                        f"runs/{run.folder.path.name}/scores/{file.name} is damaged, or is of other weights, and was "
                        "left out. Run the study again to measure it again."
                    ] * (run.scores.certificate is None)
        return notes


def _are_alike(a: MethodResult, b: MethodResult) -> bool:
    return (a.record.unit, a.record.suite) == (b.record.unit, b.record.suite) and a.record.has_same_targets(b.record)


def read_study_result(study: StudyFolder) -> StudyResult:
    """Read all that a study has stored, or refuse it if one of its runs is not its own."""
    manifest, methods = study.manifest(), []
    study.require_own_runs(manifest.methods)
    for name, record in manifest.methods.items():
        runs = [(entry, study.run(entry.run)) for entry in record.runs]
        results = [
            RunResult(entry.init_seed, entry.data_seed, run, run.status(), run.scores(record.settings))
            for entry, run in runs
        ]
        methods.append(MethodResult(name, record, results))
    return StudyResult(manifest.name, methods, manifest.tuning)


def run_result(run: RunFolder, records: dict[str, MethodRecord], scores: dict[str, RunScores]) -> StudyResult:
    """Present one run, with these scores for each method, as if it were a study of its own."""
    config = run.config()
    methods = [
        MethodResult(name, record, [RunResult(config.init_seed, config.data_seed, run, run.status(), scores[name])])
        for name, record in records.items()
    ]
    return StudyResult(run.path.resolve().name, methods)
