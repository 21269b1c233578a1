"""Turns a study file into checked methods and runs, and fits them to what a folder already holds."""

from collections import Counter
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import partial, reduce
from itertools import chain, compress
from operator import or_
from pathlib import Path

from lengthgen.config.sweeps import label
from lengthgen.devices import Hardware, count_cores
from lengthgen.errors import DifferentStudyError, InputError, require_extra, shorten, suggest, under
from lengthgen.evaluation.pairs import NO_LEAK
from lengthgen.runs.checking import check_key, users_parts
from lengthgen.runs.code import copy_code, current_imports
from lengthgen.runs.limits import check_model, check_stack
from lengthgen.runs.measuring import is_complete
from lengthgen.runs.method import Method
from lengthgen.runs.request import RunRequest
from lengthgen.runs.spec import TrainingSpec
from lengthgen.runs.starting import (
    OTHER_DATA,
    check_start,
    require_fitting,
    require_same_kind,
    source_method,
    source_name,
    source_run,
)
from lengthgen.runs.stored import write_run
from lengthgen.runs.warnings import method_warnings
from lengthgen.store.files import digest, slug
from lengthgen.store.folders import StudyFolder
from lengthgen.store.records import dump_record
from lengthgen.store.run_records import RunStatus
from lengthgen.store.study_records import TRACKING, MethodRecord, RunEntry, StartRecord, StudyManifest
from lengthgen.study.differences import imports_difference, training_difference
from lengthgen.study.file import MethodDraft, StudyFile
from lengthgen.study.outranked import kept_values
from lengthgen.study.plugin_checker import PluginChecker, Verdict
from lengthgen.study.seeds import require_fresh
from lengthgen.study.sizing import MethodReader, UnsizedMethod, share_windows, sized_for, tracking_warnings
from lengthgen.study.stored import StoredStudy, run_methods, sound_config
from lengthgen.tasks import DataSource

_WORK_A_THREAD = 2 * 10**8
"""Parameters × tokens in a step. With less for each thread, they mostly wait for one another."""


@dataclass
class PlannedRun:
    """One pair of seeds, with the methods that share its training."""

    name: str
    init_seed: int
    data_seed: int
    methods: list[Method] = field(default_factory=list)
    start: StartRecord | None = None


class StudyPlan:
    """Checks a study's methods, and works out the runs that its folder lacks.

    Making a plan writes nothing but tokenized corpora. `commit` writes the rest.
    """

    def __init__(self, study: StudyFile, folder: StudyFolder, only: Sequence[str] | None, hardware: Hardware) -> None:
        self.study, self.folder, self.hardware, self.device = study, folder, hardware, hardware.device
        self.records: dict[str, MethodRecord] = {}
        """The manifest's methods, stored ones included."""
        self.runs: dict[str, PlannedRun] = {}
        self.tasks: dict[str, DataSource] = {}
        """The task of each chosen method."""
        self.awaiting: dict[str, dict[str, str]] = {}
        """For each method that cannot start yet, its runs whose sources have no weights, each with that source."""
        self._trainings: dict[str, TrainingSpec] = {}
        self._on_data: dict[str, list[str]] = {}
        self._reader = MethodReader(study, folder.corpora, hardware)
        self._warnings: list[str] = []
        self._stored = StoredStudy(folder, study.name, study.origin)
        self._planned_before: dict[str, MethodRecord] = {}
        """The manifest's methods as they were, those that never began included."""
        self._awaited_trials: list[str] = []
        self._checker = PluginChecker(study.origin, folder.corpora)
        self._verdicts: dict[str, Verdict] = {}
        chosen = select_methods(study, only)
        stored = self._read_stored(chosen)
        all_unsized = self._reader.read_all(chosen, stored)
        share_windows(all_unsized, stored)
        self._require_same_study(all_unsized, stored)
        self._keys = {name: _training_key(unsized) for name, unsized in all_unsized.items()}
        """A digest of each method's training. Methods with the same one share their runs."""
        self._stack_sizes = {
            self._keys[name]: each.training.train.stack for name, each in reversed(all_unsized.items())
        }
        """How many runs of each training may be stacked: what the first method with that training says."""
        runs = {(key, seeds) for name, key in self._keys.items() for seeds in study.methods[name].seeds}
        self._study_runs = Counter(key for key, _ in runs)
        self.records = dict(stored)
        with closing(self._checker):
            for name in chosen:
                self._add(name, all_unsized, stored)
        # In the file's order, then the methods that only earlier versions of the file had.
        self.records = {name: self.records[name] for name in [*study.methods, *stored] if name in self.records}
        self._stored.inspect(self.records)
        self._require_same_imports()

    def pending(self) -> list[PlannedRun]:
        """The runs that lack their weights or some of their scores."""
        return [
            run
            for run in self.runs.values()
            if self.folder.run(run.name).weights in self._stored.damaged
            or not all(is_complete(self.folder.run(run.name), self.records[method.name]) for method in run.methods)
        ]

    def stacks(self) -> list[list[PlannedRun]]:
        """Group the pending runs into those that are trained as one. Most groups have one run."""
        stacks: list[list[PlannedRun]] = []
        filling: dict[str, list[PlannedRun]] = {}
        for run in self.pending():
            key = self._keys[run.methods[0].name]
            if self.folder.run(run.name).weights.exists():
                stacks.append([run])
            elif 0 < len(filling.get(key, [])) < self._stack_sizes[key]:
                filling[key].append(run)
            else:
                filling[key] = [run]
                stacks.append(filling[key])
        return stacks

    def requests(self) -> list[RunRequest]:
        return [
            RunRequest(
                run.name, [each.name for each in run.methods], run.methods[0].training.train.steps, stack[0].name
            )
            for stack in self.stacks()
            for run in stack
        ]

    def notices(self) -> list[str]:
        """What the user should know before the runs start: how its input was read, and warnings."""
        warnings = [f"{name}: {warning}" for name in self.tasks for warning in self.records[name].warnings]
        on_data = [note for name in self.tasks for note in self._on_data[name] if note in self.records[name].notes]
        read = [*self.study.notices, *kept_values(self.study), *self._reader.notices, *dict.fromkeys(on_data)]
        return [*read, *self._warnings, *warnings]

    def repairs(self) -> list[str]:
        """A sentence for each damaged file that the folder held."""
        return self._reader.repairs + self._stored.notices

    def threads(self, run: PlannedRun) -> int:
        """The CPU threads of a run. They depend on neither --jobs nor what is left to do, which so change no result."""
        training, parameters = run.methods[0].training, self.records[run.methods[0].name].parameters
        tokens = self._stacked(run.methods[0].name) * training.train.batch_size * training.sizes.train_tokens
        jobs = sum(-(-runs // self._stack_sizes[key]) for key, runs in self._study_runs.items())
        useful = parameters * tokens // _WORK_A_THREAD
        return training.train.threads or max(min(self.hardware.cores or count_cores() // jobs, useful), 1)

    def _stacked(self, method: str) -> int:
        """The most runs in a stack of this method."""
        return min(self._stack_sizes[self._keys[method]], self._study_runs[self._keys[method]])

    def commit(self) -> None:
        """Write the manifest, and each run's config and status."""
        # The manifest first: a folder that has runs and no manifest would look like somebody else's.
        waiting = [name for name in self._awaited_trials if name not in self.records and name in self.study.methods]
        self.folder.write_manifest(StudyManifest(self.study.name, self.records, waiting))
        self._stored.repair()
        for planned in self.runs.values():
            run, first, seeds = (
                self.folder.run(planned.name),
                planned.methods[0],
                (planned.init_seed, planned.data_seed),
            )
            for method in planned.methods:
                for name, plugin in method.plugins().items():
                    for copy in copy_code(run, name, plugin, method.imports.get(name, {})):
                        self._stored.notices.append(f"{copy} was damaged or out of date, and has been copied again")
            write_run(
                run,
                run_methods(self.records, self.records[first.name].stem),
                seeds=seeds,
                origin=self.study.origin,
                threads=self.threads(planned),
                fingerprint=first.training.fingerprint(*seeds),
                start=planned.start,
            )
        pending = {planned.name for planned in self.pending()}
        for name in self.runs:
            run = self.folder.run(name)
            status = run.status() if run.holds_results() else RunStatus()
            if not run.in_use():
                run.drop_ticket()
                run.write_status(replace(status, state="waiting" if name in pending else "done", detail=""))

    def _read_stored(self, chosen: list[str]) -> dict[str, MethodRecord]:
        """The stored methods that have begun, each with the seeds that have."""
        if (manifest := self._stored.manifest()) is None:
            return {}
        folder = self.folder
        self._planned_before, self._awaited_trials = manifest.methods, manifest.tuning
        if manifest.name != self.study.name:
            raise self._different(f'it is named "{manifest.name}", not "{self.study.name}"')
        stored = {}
        for name, record in manifest.methods.items():
            folders = [folder.run(seeds.run) for seeds in record.runs]
            # A method with nothing to lose may be redefined. One that is not being run keeps its bad news.
            news = () if name in chosen else ("diverged", "failed") if name in self.study.methods else ("diverged",)
            if any(run.holds_results() or run.in_use() or run.status().state in news for run in folders):
                begun = [run.holds_results() or run.status().state != "waiting" for run in folders]
                stored[name] = replace(record, runs=list(compress(record.runs, begun)))
        return stored

    def _different(self, why: str) -> DifferentStudyError:
        return different_study(self.folder, why)

    def _require_same_study(self, all_unsized: dict[str, UnsizedMethod], stored: dict[str, MethodRecord]) -> None:
        kinds = {record.setup.task["kind"] for record in stored.values()}
        if stored and not kinds & {unsized.training.task.kind for unsized in all_unsized.values()}:
            raise self._different(f"its task is {', '.join(sorted(kinds))}")
        if stored and not stored.keys() & all_unsized.keys() and not self.folder.holds_trials:
            raise self._different(f"its methods are {shorten(', '.join(stored))}")

    def _add(self, name: str, all_unsized: dict[str, UnsizedMethod], stored: dict[str, MethodRecord]) -> None:
        unsized, sharing = all_unsized[name], [other for other, key in self._keys.items() if key == self._keys[name]]
        differs = partial(training_difference, unsized, origin=self.study.origin)
        if name in stored and (difference := differs(stored[name], ignored=TRACKING)):
            raise self._different(f'method "{name}" was trained with {difference}')
        alike = (each for each in stored.values() if _source_entry(unsized) in (None, each.suite) and not differs(each))
        twin = stored.get(name) or next(alike, None)
        if twin is not None:
            stem, bounds = twin.stem, sized_for(twin)
        else:
            stem, bounds = slug(sharing[0]), reduce(or_, (all_unsized[other].test for other in sharing))
            if any(record.stem == stem for record in stored.values()):
                stem += f"-{self._keys[name][:6]}"

        with self.study.blame(unsized.draft):
            training = unsized.training.settle(unsized.train, bounds)
            reached = training.ids.build().highest(unsized.test, training=False)
            training = replace(training, sizes=replace(training.sizes, test_id=max(reached, training.sizes.test_id)))
            method = Method.read(name, training, unsized.eval, self.study.origin)
            record = method.record(unsized.task)
            check_model(training, self.device, record.parameters)
            check_stack(training, self._stacked(name), record.parameters, self.hardware)
            if training.train.tensorboard:
                require_extra("tensorboard", "tensorboard", "train.tensorboard")
            warnings = [*record.warnings, *method_warnings(method, unsized.task)]
            earlier = twin or self._planned_before.get(name)
            method = replace(method, imports=current_imports(method.plugins(), earlier.imports if earlier else {}))
            method, checked = self._check_plugins(method, record, unsized.task)
        settings = method.settings(evaluator := method.evaluator(unsized.task))
        self._on_data[name] = evaluator.notices()
        record = replace(record, settings=settings, imports=method.imports, checked=checked, warnings=warnings)
        self._warnings += [f"{name}: {warning}" for warning in tracking_warnings(unsized, twin)]
        begun = [(run.init_seed, run.data_seed) for run in stored[name].runs] if name in stored else []
        runs = [RunEntry.named(stem, *seeds) for seeds in sorted({*begun, *unsized.draft.seeds})]
        for entry in runs:
            self.runs.setdefault(entry.run, PlannedRun(entry.run, entry.init_seed, entry.data_seed)).methods.append(
                method
            )
        self.tasks[name], self._trainings[name] = unsized.task, training
        with self.study.blame(unsized.draft):
            notes = [note for entry in runs for note in self._find_start(name, entry, training, unsized.task)]
            if OTHER_DATA in notes:
                self._warnings.append(f"{name} starts from another run: {OTHER_DATA}")
                record = replace(record, notes=[note for note in record.notes if note != NO_LEAK])
            record = _described(
                replace(record, notes=[*record.notes, *dict.fromkeys(notes)]), unsized.draft, stored.get(name)
            )
        self.records[name] = replace(record, stem=stem, sized_for=dump_record(bounds), runs=runs)

    def _find_start(self, method: str, entry: RunEntry, training: TrainingSpec, task: DataSource) -> list[str]:
        """Check the run that this one starts from, and return notes on it. Once this has begun, that may be gone."""
        planned, run = self.runs[entry.run], self.folder.run(entry.run)
        if (name := source_name(training, planned.init_seed)) is None:
            return []
        config = sound_config(run) if run.holds_results() else None
        needed = config is None or config.start is None
        if (source := source_method(training.train.start_from)) is not None:
            with under("train.start_from"):
                source = self._source_of(method, source)
                own = self.folder.run(self._run_of(source, entry))
                require_same_kind(self.records[source].setup, training, task, source)
            if needed and not own.weights.exists():
                if source in self._trainings and method not in self.awaiting:
                    with under("train.start_from"):
                        require_fitting(self._trainings[source], training, task.vocabulary)
                self.awaiting.setdefault(method, {})[entry.run] = own.path.name
                return []
            name = str(own.path.resolve())
        if needed or source_run(name, self.study.origin).weights.exists():
            planned.start = check_start(training, task, name, self.study.origin)
        if config is not None and config.start is not None:
            if (planned.start or config.start).weights_sha256 != config.start.weights_sha256:
                raise self._different(f"{planned.name} started from other weights than {name} has now")
            planned.start = config.start
        assert planned.start is not None
        return planned.start.notes

    def _source_of(self, method: str, source: str) -> str:
        """The full name of the method that this one starts from."""
        if self.study.methods[method].tune is not None:
            raise InputError("a method that starts from another cannot be tuned. Set tune = false in it.")
        if source not in (earlier := self.study.before(method)):
            raise InputError(f'no method "{source}" stands before this one. {suggest(source, earlier)}')
        return earlier[source]

    def _run_of(self, source: str, entry: RunEntry) -> str:
        """The run of the method `source` that has the seeds of this entry."""
        for own in self.records[source].runs if source in self.records else []:
            if (own.init_seed, own.data_seed) == (entry.init_seed, entry.data_seed):
                return own.run
        raise InputError(f'"{source}" has no run with the seeds of {entry.run}. Run it too, with those seeds.')

    def _check_plugins(self, method: Method, record: MethodRecord, task: DataSource) -> tuple[Method, str]:
        """Check the user's classes, unless they have passed as they are.

        Return the method with all the files that its plug-ins use, and the key of the check that it has passed.
        """
        if not users_parts(method):
            return method, ""
        if (key := check_key(method, task)) not in {each.checked for each in self._planned_before.values()}:
            if (verdict := self._verdicts.get(key)) is None:
                verdict = self._verdicts[key] = self._checker.check(record)
            if verdict.fault:
                raise InputError(verdict.fault)
            if verdict.obstacle:
                self._warnings.append(f"{method.name} could not be checked before training: {verdict.obstacle}")
                return method, ""
            known = {name: method.imports.get(name, {}) | files for name, files in verdict.imports.items()}
            method = replace(method, imports=current_imports(method.plugins(), known))
        return method, check_key(method, task)

    def _require_same_imports(self) -> None:
        """Refuse a run whose plug-ins used a file that has changed, even one that only its own training reached."""
        for planned in self.runs.values():
            run = self.folder.run(planned.name)
            if run.holds_results() and (config := sound_config(run)) is not None:
                training, foreseen = planned.methods[0].training, next(iter(config.methods.values())).imports
                for known in (config.imports, foreseen):
                    if difference := imports_difference(training, known):
                        raise self._different(f"{planned.name} was trained with {difference}")
                for name, plugin in training.plugins().items() if config.fingerprint else ():
                    new = plugin.files().keys() - config.imports.get(name, {}) - foreseen.get(name, {}).keys()
                    for file in sorted(file for file in new if not Path(file).is_absolute()):
                        if file in plugin.read_at_import:
                            raise self._different(f"{planned.name} was trained with no {file}, which {name} uses")
                        warning = f"{name} now reads {file}, which the runs that are trained did not read"
                        self._warnings += [warning] * (warning not in self._warnings)


def _source_entry(method: UnsizedMethod) -> str | None:
    """The entry of the suite in which a method finds the one that it starts from, if it starts from one."""
    return None if source_method(method.training.train.start_from) is None else method.draft.entry.name


def _training_key(method: UnsizedMethod) -> str:
    """A digest of a method's training. "method:NAME" means other weights on each entry, so the entry is part of it."""
    identity, entry = method.training.identity(), _source_entry(method)
    return digest([identity, entry] if entry else identity)


def _described(record: MethodRecord, draft: MethodDraft, stored: MethodRecord | None) -> MethodRecord:
    """Add what the study file says of a method. One that was tuned stays so, even if the file now names its values."""
    tuning = draft.tuning or (stored.tuning if stored else None)
    if tuning is not None:
        require_fresh(draft.seeds, tuning.asked["seeds"])
    swept = {
        key: value if isinstance(value, bool | int | float | str) else label(value)
        for key, value in draft.swept.items()
    }
    swept_from, caption = draft.written_as * bool(swept or draft.entry.name), draft.table.get("caption", "").strip()
    return replace(record, swept_from=swept_from, swept=swept, suite=draft.entry.name, tuning=tuning, caption=caption)


def different_study(folder: StudyFolder, why: str) -> DifferentStudyError:
    return DifferentStudyError(
        f"{folder.path} holds a different study: {why}. Nothing was changed; choose another --out."
    )


def select_methods(study: StudyFile, only: Sequence[str] | None) -> list[str]:
    """List the methods that `only` names. A name picks one, all that are made of one, or all on one task."""
    if only is None:
        return list(study.methods)
    picks = {name: study.names(name).picking() for name in study.methods}
    known = dict.fromkeys(chain(study.methods, *picks.values()))
    for name in only or [""]:
        if name not in known:
            raise InputError(f'{study.label} has no method "{name}". {suggest(name, known)}')
    return [name for name, words in picks.items() if any(word in only for word in words)]
