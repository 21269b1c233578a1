"""`Plan`: a study's checked methods and the runs that its folder lacks. Committing it writes them to the folder."""

from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, field, replace

from lengthgen.launch import forget_job, in_use, status_of
from lengthgen.launch.launcher import RunRequest, Stack, Work
from lengthgen.methods.method import Method
from lengthgen.plugins.copies import copy_code
from lengthgen.runs.measuring import is_complete
from lengthgen.runs.stored import installed_versions
from lengthgen.store.files import digest
from lengthgen.store.folders import StudyFolder
from lengthgen.store.run_records import RunStatus
from lengthgen.store.study_records import MethodRecord, RunConfig, RunEntry, StartRecord, StudyManifest
from lengthgen.study.file import StudyFile
from lengthgen.study.repair import Inspection, sharing_runs
from lengthgen.tasks import DataSource


@dataclass
class PlannedMethod:
    """A method that has passed all its checks."""

    name: str
    method: Method
    task: DataSource
    record: MethodRecord
    stack: int
    """The most runs that are trained as one."""
    threads: int
    starts: dict[str, StartRecord] = field(default_factory=dict)
    """For `train.start_from`: the source of each run, by the run's name."""
    missing_sources: dict[str, str] = field(default_factory=dict)
    """For each run whose source has no weights yet, the name of that source."""


@dataclass
class Plan:
    """What `reconcile` has found. Nothing of it is in the folder before `commit`."""

    study: StudyFile
    """With the folder's values for the keys that it leaves open."""
    folder: StudyFolder
    inspection: Inspection
    stored_manifest: StudyManifest
    begun: dict[str, MethodRecord]
    """The stored methods that have something to lose."""
    notices: list[str]
    """What the user should know before the runs start: how the input was read, and warnings."""
    repairs: list[str]
    """A sentence for each damaged file. `commit` adds to them."""
    methods: dict[str, PlannedMethod] = field(default_factory=dict)
    """The chosen methods."""

    def records(self, names: Collection[str] | None = None) -> dict[str, MethodRecord]:
        """The stored records, updated with these planned ones or with all. Those that the file has come first."""
        records = self.begun | {name: self.methods[name].record for name in (self.methods if names is None else names)}
        return {name: records[name] for name in [*self.study.methods, *records] if name in records}

    def runs(self, names: Collection[str] | None = None) -> dict[RunEntry, list[PlannedMethod]]:
        """Each run of these methods or of all, with the methods that share it."""
        runs = defaultdict(list)
        for name in self.methods if names is None else names:
            for entry in self.methods[name].record.runs:
                runs[entry].append(self.methods[name])
        return runs

    def ready(self) -> list[str]:
        """The methods that wait neither for their trials nor for the runs that they start from."""
        drafts = self.study.methods
        return [name for name, each in self.methods.items() if not (drafts[name].awaits_trials or each.missing_sources)]

    def work(self, names: Collection[str] | None = None) -> Work:
        """The runs of these methods that lack their weights or some scores, grouped into stacks."""
        stacks: list[Stack] = []
        filling: dict[str, Stack] = defaultdict(list)
        runs = self.runs(names)
        for entry, methods in runs.items():
            run = self.folder.run(entry.run)
            is_trained = run.weights.exists() and run.weights not in self.inspection.damaged
            if is_trained and all(is_complete(run, planned.record) for planned in methods):
                continue
            first = methods[0]
            request = RunRequest(entry.run, [planned.name for planned in methods], first.record.steps)
            if is_trained:
                stacks.append([request])
            elif 0 < len(filling[first.record.stem]) < first.stack:
                filling[first.record.stem].append(request)
            else:
                stacks.append([request])
                filling[first.record.stem] = stacks[-1]
        return Work(self.folder, stacks, max((methods[0].threads for methods in runs.values()), default=1))

    def commit(self, names: Collection[str]) -> Work:
        """Write the manifest, repair the folder, and prepare the runs of these methods. Return those still to do."""
        records = self.records(self.ready())
        tuning = self.stored_manifest.tuning
        awaited = {name: tuning[name] for name in tuning if name in self.study.methods and name not in records}
        # The manifest first: a folder that has runs and no manifest would look like somebody else's.
        self.folder.write_manifest(StudyManifest(self.study.name, records, awaited))
        self.repairs += self.inspection.repair()
        runs = self.runs(names)
        for entry, methods in runs.items():
            self._copy_code(entry, methods)
            self._write_config(entry, methods[0], sharing_runs(records, methods[0].record.stem))
        work = self.work(names)
        pending = {request.run for request in work.requests}
        for entry in runs:
            self._reset_status(entry, entry.run in pending)
        return work

    def _copy_code(self, entry: RunEntry, methods: list[PlannedMethod]) -> None:
        run = self.folder.run(entry.run)
        for planned in methods:
            for name, plugin in planned.method.plugins().items():
                for copy in copy_code(run, name, plugin, planned.method.imports.get(name, {})):
                    self.repairs.append(f"{copy} was damaged or out of date, and has been copied again")

    def _write_config(self, entry: RunEntry, first: PlannedMethod, methods: dict[str, MethodRecord]) -> None:
        """Write a run's config. A run that has begun keeps its threads, its versions and its first method."""
        run = self.folder.run(entry.run)
        origin = str(self.study.origin)
        start = first.starts.get(entry.run)
        if not run.holds_results():
            config = RunConfig(*entry.seeds, first.threads, installed_versions(), origin, methods, start=start)
            run.write_config(replace(config, fingerprint=digest([entry.seeds, first.record.spec.identity()])))
            return
        stored = run.config()
        in_order = {name: methods[name] for name in [*stored.methods, *methods] if name in methods}
        updated = replace(stored, origin=origin, methods=in_order, start=stored.start or start)
        if updated != stored:
            run.write_config(updated)

    def _reset_status(self, entry: RunEntry, is_pending: bool) -> None:
        """Clear an earlier failure or job from a run that nothing is working on."""
        run = self.folder.run(entry.run)
        if not in_use(run):
            status = status_of(run) if run.holds_results() else RunStatus()
            forget_job(run)
            run.write_status(replace(status, state="waiting" if is_pending else "done", detail=""))
