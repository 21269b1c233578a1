"""Turns a study file into checked methods and runs, and fits them to what a folder already holds."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import reduce
from itertools import compress
from operator import or_
from typing import Any

from lengthgen.devices import Hardware, count_cores
from lengthgen.errors import DifferentStudyError, InputError, require_extra, shorten, suggest, under
from lengthgen.evaluation import EvalConfig, evaluator_for
from lengthgen.ids import InputBounds
from lengthgen.options import leaves
from lengthgen.registry import digest_of
from lengthgen.runs.limits import check_tests, check_training
from lengthgen.runs.measuring import is_complete
from lengthgen.runs.method import Method
from lengthgen.runs.request import RunRequest
from lengthgen.runs.spec import TrainingSpec
from lengthgen.runs.stored import write_run
from lengthgen.store.files import digest, slug
from lengthgen.store.folders import StudyFolder
from lengthgen.store.records import dump_record
from lengthgen.store.run_records import RunStatus
from lengthgen.store.study_records import MethodRecord, RunEntry, StudyManifest
from lengthgen.study.file import MethodDraft, StudyFile, kept_values
from lengthgen.tasks import DataSource
from lengthgen.tasks.text.documents import list_skipped
from lengthgen.training.loop import tracking_evaluator

_WORK_A_THREAD = 2 * 10**8
"""Parameters × tokens in a step. With less for each thread, they mostly wait for one another."""


@dataclass
class PlannedRun:
    """One pair of seeds, with the methods that share its training."""

    name: str
    init_seed: int
    data_seed: int
    methods: list[Method] = field(default_factory=list)


@dataclass
class _UnsizedMethod:
    """A method whose defaults are not yet sized."""

    draft: MethodDraft
    training: TrainingSpec
    eval: EvalConfig
    task: DataSource
    train: InputBounds
    test: InputBounds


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
        self._skipped_files: list[str] = []
        self._opened: dict[str, tuple[DataSource, dict[str, Any], InputBounds]] = {}
        chosen = _select(study, only)
        stored = self._read_stored(chosen)
        all_unsized = {name: self._read_unsized(draft) for name, draft in study.methods.items()}
        self._share_windows(all_unsized, stored)
        self._require_same_study(all_unsized, stored)
        self._keys = {name: digest(unsized.training.identity()) for name, unsized in all_unsized.items()}
        """A digest of each method's training. Methods with the same one share their runs."""
        self._study_runs = len(
            {(key, seeds) for name, key in self._keys.items() for seeds in study.methods[name].seeds}
        )
        self.records = dict(stored)
        for name in chosen:
            self._add(name, all_unsized, stored)
        # In the file's order, then the methods that only earlier versions of the file had.
        self.records = {name: self.records[name] for name in [*study.methods, *stored] if name in self.records}

    def pending(self) -> list[PlannedRun]:
        """The runs that lack their weights or some of their scores."""
        return [
            run
            for run in self.runs.values()
            if not all(is_complete(self.folder.run(run.name), self.records[method.name]) for method in run.methods)
        ]

    def requests(self) -> list[RunRequest]:
        return [
            RunRequest(run.name, [method.name for method in run.methods], run.methods[0].training.train.steps)
            for run in self.pending()
        ]

    def notices(self) -> list[str]:
        """What the user should know before the runs start: outranked overrides, skipped files and warnings."""
        warnings = [f"{name}: {warning}" for name in self.tasks for warning in self.records[name].warnings]
        return [*kept_values(self.study), *self._skipped_files, *warnings]

    def threads(self, run: PlannedRun) -> int:
        """The CPU threads of a run. They depend on neither --jobs nor what is left to do, which so change no result."""
        training, parameters = run.methods[0].training, self.records[run.methods[0].name].parameters
        useful = parameters * training.train.batch_size * training.sizes.train_tokens // _WORK_A_THREAD
        return training.train.threads or max(min(self.hardware.cores or count_cores() // self._study_runs, useful), 1)

    def commit(self) -> None:
        """Write the manifest, and each run's config and status."""
        # The manifest first: a folder that has runs and no manifest would look like somebody else's.
        self.folder.write_manifest(StudyManifest(self.study.name, self.records))
        for planned in self.runs.values():
            run = self.folder.run(planned.name)
            records = {
                name: replace(record, runs=[])
                for name, record in self.records.items()
                if record.stem == self.records[planned.methods[0].name].stem
            }
            sources = {name: path for method in planned.methods for name, path in method.sources().items()}
            write_run(
                run,
                records,
                seeds=(planned.init_seed, planned.data_seed),
                origin=self.study.origin,
                threads=self.threads(planned),
                sources=sources,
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
        folder = self.folder
        folder.refuse_if_foreign()
        if not folder.manifest_file.exists():
            return {}
        manifest = folder.manifest()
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
        return DifferentStudyError(
            f"{self.folder.path} holds a different study: {why}. Nothing was changed; choose another --out."
        )

    def _read_unsized(self, draft: MethodDraft) -> _UnsizedMethod:
        with self.study.blame(draft):
            training = TrainingSpec.read(draft.table, self.study.origin)
            with under("eval"):
                config = EvalConfig.read(draft.table.get("eval", {}))
            if (key := digest(training.task.dump())) not in self._opened:
                with under("task"):
                    task = training.task.build()
                    data = task.prepare(self.study.origin, self.folder.corpora)
                    self._opened[key] = task, data, task.footprint(None)
                self._skipped_files += list_skipped(data.get("skipped", []))
            task, data, train = self._opened[key]
            with under("eval"):
                evaluator = evaluator_for(task)(task, config)
            with under("train"):
                tracking = tracking_evaluator(task, training.train)
            sizes = evaluator.sizes() + (tracking.sizes() if tracking else [])
            with under("eval.lengths"):
                corners = {
                    max(sizes, key=lambda s: (s.length, s.second or 0)),
                    max(s for s in sizes if s.second is None),
                }
                test = reduce(or_, map(task.footprint, corners))
            return _UnsizedMethod(draft, replace(training, data=data), evaluator.config, task, train, test)

    def _share_windows(self, all_unsized: dict[str, _UnsizedMethod], stored: dict[str, MethodRecord]) -> None:
        """Give the methods on one corpus the same targets, whatever lengths each asks for."""
        contexts: dict[str, int] = {}
        known = [(record.setup.data, record.eval["context"]) for record in stored.values()]
        for data, context in known + [
            (unsized.training.data, unsized.eval.context) for unsized in all_unsized.values()
        ]:
            if data:
                contexts[data["digest"]] = max(contexts.get(data["digest"], 0), context)
        for unsized in all_unsized.values():
            if unsized.training.data:
                unsized.eval = unsized.eval.model_copy(update={"context": contexts[unsized.training.data["digest"]]})

    def _require_same_study(self, all_unsized: dict[str, _UnsizedMethod], stored: dict[str, MethodRecord]) -> None:
        kinds = {record.setup.task["kind"] for record in stored.values()}
        if stored and not kinds & {unsized.training.task.kind for unsized in all_unsized.values()}:
            raise self._different(f"its task is {', '.join(sorted(kinds))}")
        if stored and not stored.keys() & all_unsized.keys():
            raise self._different(f"its methods are {shorten(', '.join(stored))}")

    def _add(self, name: str, all_unsized: dict[str, _UnsizedMethod], stored: dict[str, MethodRecord]) -> None:
        unsized, sharing = all_unsized[name], [other for other, key in self._keys.items() if key == self._keys[name]]
        if name in stored and (difference := self._difference(unsized, stored[name])):
            raise self._different(f'method "{name}" was trained with {difference}')
        twin = stored.get(name) or next((e for e in stored.values() if not self._difference(unsized, e)), None)
        if twin is not None:
            stem, sized_for = twin.stem, _sized_for(twin)
        else:
            stem, sized_for = slug(sharing[0]), reduce(or_, (all_unsized[other].test for other in sharing))
            if any(record.stem == stem for record in stored.values()):
                stem += f"-{self._keys[name][:6]}"

        with self.study.blame(unsized.draft):
            training = unsized.training.settle(unsized.train, sized_for)
            reached = training.ids.build().highest(unsized.test, training=False)
            training = replace(training, sizes=replace(training.sizes, test_id=max(reached, training.sizes.test_id)))
            method = Method.read(name, training, unsized.eval, self.study.origin)
            record = method.record(unsized.task)
            check_training(training, record.parameters, self.hardware)
            if training.train.tensorboard:
                require_extra("tensorboard", "tensorboard", "train.tensorboard")
            check_tests(training, unsized.test, unsized.eval.examples, self.device)
        earlier = [(run.init_seed, run.data_seed) for run in stored[name].runs] if name in stored else []
        runs = []
        for init, data in sorted({*earlier, *unsized.draft.seeds}):
            run = f"{stem}-seed{init}" if init == data else f"{stem}-init{init}-data{data}"
            self.runs.setdefault(run, PlannedRun(run, init, data)).methods.append(method)
            runs.append(RunEntry(init, data, run))
        self.tasks[name] = unsized.task
        self.records[name] = replace(record, stem=stem, sized_for=dump_record(sized_for), runs=runs)

    def _difference(self, unsized: _UnsizedMethod, record: MethodRecord) -> str | None:
        """How a stored method's training differs from this one's, if it does."""
        trained, sources = record.setup, unsized.training.sources()
        for name in {*trained.code, *sources}:
            source = sources.get(name)
            if source is None or name not in trained.code:
                return f"{name}" if source is None else f"no {name}"
            if trained.code[name] != digest_of(source):
                return f"an earlier version of {name}"
        # Read again, so that options added by a later release take their defaults on both sides.
        before = dict(leaves(TrainingSpec.restore(trained, self.study.origin, sources).identity()))
        settled, bounds = unsized.training, _sized_for(record)
        if len(bounds.places) == len(unsized.train.places):  # with other levels of IDs, the task differs anyway
            with suppress(InputError):
                settled = settled.settle(unsized.train, bounds)
        now = dict(leaves(settled.identity()))
        for key in [*before, *now]:
            if before.get(key) != now.get(key):
                if key == ("task", "corpus"):
                    return "a corpus that has changed since"
                was, wanted = (shorten(repr(values.get(key)), 200) for values in (before, now))
                return f"{'.'.join(key)} = {was}, not {wanted}"
        return None


def _sized_for(record: MethodRecord) -> InputBounds:
    bounds = InputBounds(**record.sized_for)
    return replace(bounds, places=tuple(bounds.places))


def _select(study: StudyFile, only: Sequence[str] | None) -> list[str]:
    """List the methods that `only` names. A name picks one method, or all that a sweep makes of it."""
    if only is None:
        return list(study.methods)
    known = [*study.methods, *(draft.written_as for draft in study.methods.values())]
    for name in only or [""]:
        if name not in known:
            raise InputError(f'{study.label} has no method "{name}". {suggest(name, dict.fromkeys(known))}')
    return [name for name, draft in study.methods.items() if name in only or draft.written_as in only]
