"""Chooses each method's settings by trials on seeds and examples of their own.

The trials are a study of their own, in the folder `tuning/` of the one that they serve.
"""

import json
import math
from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean

from lengthgen.config.options import has, leaves
from lengthgen.config.sweeps import Point, changed, name_at
from lengthgen.devices import Hardware
from lengthgen.errors import InputError
from lengthgen.metrics import METRICS
from lengthgen.runs.measuring import is_complete
from lengthgen.runs.starting import FREE_KEYS, source_method
from lengthgen.store.folders import StudyFolder, trial_path
from lengthgen.store.run_records import LengthScores
from lengthgen.store.study_records import MethodRecord, StudyManifest, Trial, TrialRun, TuningRecord
from lengthgen.study.file import MethodDraft, StudyFile
from lengthgen.study.plan import StudyPlan, different_study, select_methods
from lengthgen.study.seeds import read_seeds
from lengthgen.study.stored import StoredStudy

_VALIDATION = {"split": "validation", "second_lengths": None, "certify": False, "diagnostics": False}
Cells = dict[int, LengthScores]
"""One run's scores by length. A run that diverged has none."""


class Tuner:
    """Finds out which of a study's chosen methods still lack their settings, plans their trials, and picks the winners.

    A choice stands once the method's own seeds have begun, so no look at their results can change it.
    """

    def __init__(self, study: StudyFile, folder: StudyFolder, only: Sequence[str] | None) -> None:
        self.folder, self._asked, self._chosen = folder, study, select_methods(study, only)
        self._manifest = StudyManifest(study.name, {})
        self._choices: dict[str, TuningRecord] = {}
        self.failures: dict[str, str] = {}
        """The cause for each run that has kept its method from a choice, by its path in the study's folder."""
        if any(draft.tune for draft in study.methods.values()):
            self._manifest = StoredStudy(folder, study.name, study.origin).manifest() or self._manifest
            self._keep_earlier_choices()

    @property
    def undecided(self) -> list[str]:
        return [name for name in self._chosen if self._asked.methods[name].tune and name not in self._choices]

    @property
    def decided(self) -> list[str]:
        undecided = set(self.undecided)
        return [name for name in self._chosen if name not in undecided]

    def study(self) -> StudyFile:
        """The study with the winners' values. A method that has no winner yet stands at its first trial's."""
        methods = dict(self._asked.methods)
        for name, draft in methods.items():
            if name in self._choices:
                methods[name] = draft.at(self._choices[name].values, tuning=self._choices[name])
            elif draft.tune is not None:
                methods[name] = draft.at(draft.tune.points()[0])
            elif source := source_method(dict(leaves(draft.table)).get(("train", "start_from"))):
                earlier = self._asked.before(name).get(source)
                methods[name] = draft.at(_inherited(draft, methods[earlier])) if earlier else draft
        return replace(self._asked, methods=methods)

    def plan_trials(self, hardware: Hardware) -> StudyPlan:
        """Plan the trials of the undecided methods, and refuse those whose scores could not be compared."""
        trials = {name: _trials(name, draft) for name, draft in self._asked.methods.items()}
        methods = {trial: draft for own in trials.values() for trial, draft in own.items()}
        study = replace(self._asked, methods=methods, notices=[])
        only = [trial for name in self.undecided for trial in trials[name]]
        plan = StudyPlan(study, self.folder.trials(), only, hardware)
        for name in self.undecided:
            first, *others = (plan.records[trial] for trial in trials[name])
            if not all(
                first.has_same_task(other) and first.eval["lengths"] == other.eval["lengths"] for other in others
            ):
                raise InputError(
                    f"{study.label}: tune.space: the trials of {name} would be scored on different examples. Keep the "
                    "problems and the tokens the same, and set eval.lengths and, on text, eval.targets."
                )
        return plan

    def announce(self) -> None:
        """Record in the study's manifest which methods wait for their trials."""
        waiting = list(dict.fromkeys([*self._manifest.tuning, *self.undecided]))
        self.folder.write_manifest(replace(self._manifest, tuning=waiting))

    def choose(self) -> list[str]:
        """Pick the winner for each undecided method whose trials have all ended, and return a sentence on each."""
        said = []
        records = self.folder.trials().manifest().methods if self.undecided else {}
        for name in self.undecided:
            if (choice := self._choose(name, records)) is not None:
                self._choices[name] = choice
                said.append(f"of {len(choice.trials)} trials, the best is {name_at(name, choice.values)}")
        return said

    def _keep_earlier_choices(self) -> None:
        for name, record in self._manifest.methods.items():
            draft, runs = self._asked.methods.get(name), [self.folder.run(entry.run) for entry in record.runs]
            if draft is None or draft.tune is None or not any(run.holds_results() or run.in_use() for run in runs):
                continue
            if record.tuning is not None and record.tuning.asked == _asked(draft):
                self._choices[name] = record.tuning
            elif name in self._chosen:
                how = "without tuning" if record.tuning is None else "after tuning with other [tune] keys"
                raise different_study(self.folder, f'method "{name}" was trained {how}')

    def _choose(self, name: str, records: dict[str, MethodRecord]) -> TuningRecord | None:
        draft, folder = self._asked.methods[name], self.folder.trials()
        trials, ranks, troubles = [], [], {}
        for trial, own in _trials(name, draft).items():
            record, runs = records[trial], []
            folder.require_own_runs({trial: record})
            for entry in (entry for entry in record.runs if (entry.init_seed, entry.data_seed) in own.seeds):
                run = folder.run(entry.run)
                if not (complete := is_complete(run, record)):
                    troubles[trial_path(entry.run)] = run.status()
                cells = run.scores(record.settings).cells if complete else {}
                runs.append((entry, {length: cell for (length, second), cell in cells.items() if second is None}))
            ranks.append(_rank(record, [cells for _, cells in runs]))
            rows = [
                TrialRun(entry.init_seed, entry.data_seed, entry.run, _scores(record, cells)) for entry, cells in runs
            ]
            trials.append(Trial(own.tuned, rows))
        blocking = {run: status for run, status in troubles.items() if status.state != "diverged"}
        if blocking or len(troubles) == len({row.run for trial in trials for row in trial.runs}):
            self.failures |= {run: status.detail or status.state for run, status in (blocking or troubles).items()}
            return None
        return TuningRecord(_asked(draft), record.eval["lengths"], trials, ranks.index(min(ranks)))


def _inherited(draft: MethodDraft, source: MethodDraft) -> Point:
    """The tuned `[model]` values that a method must share with the one that it starts from, and does not set."""
    return {
        dotted: value
        for key, value in leaves(changed({}, source.tuned))
        if key[0] == "model" and not FREE_KEYS.intersection(key[1:2])
        if (dotted := ".".join(key)) not in draft.swept and not has(draft.own, key)
    }


def _asked(draft: MethodDraft) -> dict[str, object]:
    """A method's `[tune]` keys as they are stored."""
    assert draft.tune is not None
    return json.loads(json.dumps(draft.tune.model_dump() | {"seeds": read_seeds(draft.tune.seeds)}, default=str))


def _trials(name: str, draft: MethodDraft) -> dict[str, MethodDraft]:
    if draft.tune is None:
        return {}
    seeds = read_seeds(draft.tune.seeds)
    return {name_at(name, point): draft.at(point, seeds=seeds, validation=_VALIDATION) for point in draft.tune.points()}


def _scores(record: MethodRecord, cells: Cells) -> list[tuple[int, float | None, int | None]]:
    found = (cells.get(length, LengthScores(length)) for length, _ in record.sizes)
    return [(cell.length, cell.metrics.get(record.metric), cell.examples.get(record.metric)) for cell in found]


def _rank(record: MethodRecord, runs: list[Cells]) -> tuple[float, float, float]:
    """Lower is better: by the mean score at the deciding lengths, then at the training length, then by the loss."""
    metric = METRICS[record.metric]

    def cost(lengths: list[int]) -> float:
        cells = [cells.get(length, LengthScores(length)) for cells in runs for length in lengths]
        scores = [cell.metrics.get(record.metric, metric.worst) for cell in cells]
        return round(-fmean(scores) if metric.bounded else fmean(map(math.log, scores)), 9)

    losses = [cells[length].loss if length in cells else None for cells in runs for length in record.eval["lengths"]]
    loss = fmean(math.inf if each is None else each for each in losses)
    return cost(record.eval["lengths"]), cost([record.train_length]), loss
