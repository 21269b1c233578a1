"""Fits a study's methods to what its folder already holds, and refuses a study that the folder does not belong to."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from functools import reduce
from operator import or_
from pathlib import Path

from lengthgen.checks.method import check_ids, check_optimizer, users_parts
from lengthgen.checks.process import PluginChecker, check_key
from lengthgen.config.sweeps import label
from lengthgen.config.tune import require_fresh
from lengthgen.devices import Hardware, count_cores
from lengthgen.errors import InputError, require_extra, shorten, under
from lengthgen.evaluation.task_evaluators import NO_LEAK
from lengthgen.launch import in_use, status_of
from lengthgen.methods.choices import open_attention_in_tests
from lengthgen.methods.defaults import describe_scales, describe_settling, describe_tests, merged_notices, of_training
from lengthgen.methods.description import describe_method, method_warnings
from lengthgen.methods.forecasts import require_forecast
from lengthgen.methods.limits import check_model, check_stack
from lengthgen.methods.method import Method
from lengthgen.plugins.copies import changed_import, current_imports
from lengthgen.runs.starting import OTHER_DATA
from lengthgen.store.files import digest, slug
from lengthgen.store.folders import StudyFolder
from lengthgen.store.run_spec import RunSpec
from lengthgen.store.study_records import MethodRecord, RunEntry, StudyManifest
from lengthgen.study.file import MethodDraft, StudyFile
from lengthgen.study.open_keys import with_folder_values
from lengthgen.study.outranked import outranked_keys
from lengthgen.study.plan import Plan, PlannedMethod
from lengthgen.study.repair import Inspection
from lengthgen.study.resolve import Resolver, SizedMethod, with_stored_tests
from lengthgen.study.sources import find_starts, source_spec

_WORK_PER_THREAD = 2 * 10**8
"""Parameters × tokens in a step. With less for each thread, the threads mostly wait for one another."""


def reconcile(
    study: StudyFile,
    folder: StudyFolder,
    chosen: Sequence[str],
    hardware: Hardware,
    winners: Mapping[str, MethodRecord] | None = None,
) -> Plan:
    """Check the chosen methods, and plan their runs. This writes nothing but tokenized corpora.

    `winners` has the record of the best trial of each method that has just been tuned.
    """
    inspection = Inspection(folder, study.origin)
    manifest = inspection.manifest(study.name)
    if manifest.name != study.name:
        raise folder.different_study(f'it is named "{manifest.name}", not "{study.name}"')
    begun, waiting = _sort_stored(manifest, folder, study, chosen)
    study = with_folder_values(study, begun, waiting, winners or {})

    resolver = Resolver(study, folder.corpora, hardware, begun)
    sized = resolver.read_all(chosen)
    _require_some_overlap(folder, sized, begun)

    notices = [*study.notices, *outranked_keys(study), *resolver.notices]
    plan = Plan(study, folder, inspection, manifest, begun, notices, resolver.repairs)
    with closing(PluginChecker(study.origin, folder.corpora)) as checker:
        planner = _Planner(plan, sized, hardware, checker)
        for name in chosen:
            planner.add(name)
    plan.notices += merged_notices(planner.warnings)
    derived = {name: planned.record.derived for name, planned in plan.methods.items()}
    # An undecided method only stands in for its trials, each of which derives values of its own.
    derived |= {name: [] for name in derived if study.methods[name].awaits_trials}
    plan.notices += merged_notices(derived)
    inspection.inspect(plan.records())
    _require_same_imports(plan)
    return plan


def _sort_stored(
    manifest: StudyManifest, folder: StudyFolder, study: StudyFile, chosen: Sequence[str]
) -> tuple[dict[str, MethodRecord], dict[str, MethodRecord]]:
    """Pick out the stored methods that have begun, and those that wait for their turn.

    Any other method has nothing to lose, and the study file defines it afresh.
    """
    begun = {}
    waiting = {}
    for name, record in manifest.methods.items():
        runs = [folder.run(entry.run) for entry in record.runs]
        states = {status_of(run).state for run in runs}
        # A method that was not selected keeps its stored failure. A divergence is a result even if the file drops it.
        has_failure = "diverged" in states or ("failed" in states and name in study.methods)
        if any(run.holds_results() or in_use(run) for run in runs) or (has_failure and name not in chosen):
            begun[name] = record
        elif not has_failure:
            waiting[name] = record
    return begun, waiting if begun else {}


def _require_some_overlap(
    folder: StudyFolder, methods: Mapping[str, SizedMethod], begun: Mapping[str, MethodRecord]
) -> None:
    """Refuse a study that has no task or no method in common with the folder's, since --out is then a mistake."""
    if not begun:
        return
    kinds = {record.spec.task["kind"] for record in begun.values()}
    if kinds.isdisjoint(sized.method.task.kind for sized in methods.values()):
        raise folder.different_study(f"its task is {', '.join(sorted(kinds))}")
    if begun.keys().isdisjoint(methods) and not folder.holds_trials:
        raise folder.different_study(f"its methods are {shorten(', '.join(begun))}")


class _Planner:
    """Adds methods to a plan, in the order of the study file."""

    def __init__(
        self, plan: Plan, sized: Mapping[str, SizedMethod], hardware: Hardware, checker: PluginChecker
    ) -> None:
        self.plan = plan
        self.study = plan.study
        self.sized = sized
        self.hardware = hardware
        self.checker = checker
        self.training_of = {name: digest(each.method.spec.identity()) for name, each in sized.items()}
        self.sharing: dict[str, list[str]] = defaultdict(list)
        """The methods of the file that have each training, whether or not they are chosen."""
        for name, training in self.training_of.items():
            self.sharing[training].append(name)
        runs = {(training, seeds) for name, training in self.training_of.items() for seeds in self._draft(name).seeds}
        self.run_counts = Counter(training for training, _ in runs)
        self.stack_count = sum(-(-runs // self._stack_size(training)) for training, runs in self.run_counts.items())
        self.stems: dict[str, str] = {}
        """The stem that has been given to each settled training."""
        self.warnings: dict[str, list[str]] = {}

    def add(self, name: str) -> None:
        draft = self._draft(name)
        task = self.sized[name].task
        with self.study.blame(draft), under("train.start_from"):
            self._take_scales_of_source(name)
        twin = self._stored_twin(name)
        with self.study.blame(draft):
            method = self._settle(name, twin)
            record = describe_method(method, task)
            self._check_forecasts(name, method)
            stack = self._stack_size(self.training_of[name])
            self._check_resources(method, record.parameters, stack)
            check_optimizer(method)
            warnings = [*record.warnings, *check_ids(method, task), *method_warnings(method, task)]
            method, checked = self._check_plugins(name, method, twin)
            record = replace(record, spec=method.spec, warnings=warnings, checked=checked)
            record.derived = self._describe_derived(name, method, twin)
            record = self._with_runs(name, _with_origin(record, draft, self.plan.begun.get(name)), twin)
        planned = PlannedMethod(name, method, task, record, stack, self._threads(method, record.parameters, stack))
        start_notes = find_starts(planned, self.plan)
        record.notes += start_notes
        if OTHER_DATA in start_notes:
            self.plan.notices.append(f"{name} starts from another run: {OTHER_DATA}")
            record.notes = [note for note in record.notes if note != NO_LEAK]
        self.plan.methods[name] = planned
        self.plan.notices += [note for note in method.evaluator(task).notices() if note in record.notes]
        self.warnings[name] = [*_tracking_warnings(method, twin), *warnings]

    def _draft(self, name: str) -> MethodDraft:
        return self.study.methods[name]

    def _take_scales_of_source(self, name: str) -> None:
        sized = self.sized[name]
        source = source_spec(name, sized.method, self.plan)
        if source is not None:
            started = sized.method.starting_from(source)
            sized.derived += describe_scales(sized.method.spec, started.spec)
            sized.method = started

    def _describe_derived(self, name: str, settled: Method, twin: MethodRecord | None) -> list[str]:
        training = twin.derived if twin else self._describe_training(name, settled)
        written = open_attention_in_tests(settled.attention, settled.eval, self.study.origin)
        opened = replace(settled, test_attention=written)
        return [*of_training(training), *describe_tests(opened.spec, settled.spec, self.sized[name].longest_test)]

    def _describe_training(self, name: str, settled: Method) -> list[str]:
        sized = self.sized[name]
        longest_test = max(self.sized[other].longest_test for other in self.sharing[self.training_of[name]])
        settling = describe_settling(sized.method.spec, settled.spec, longest_test)
        return [*self._draft(name).derived, *sized.derived, *settling]

    def _stack_size(self, training: str) -> int:
        """The most runs in a stack of this training. Its first method's `train.stack` counts."""
        first = self.sized[self.sharing[training][0]]
        return min(first.method.train.stack, self.run_counts[training])

    def _stored_twin(self, name: str) -> MethodRecord | None:
        """Find the stored method whose runs this method shares: its own record, or any with the same training."""
        begun = self.plan.begun
        if name not in begun:
            return next((record for record in begun.values() if not self._difference(name, record.spec)), None)
        difference = self._difference(name, begun[name].spec)
        if difference:
            raise self.plan.folder.different_study(f'method "{name}" was trained with {difference}')
        return begun[name]

    def _difference(self, name: str, stored: RunSpec) -> str | None:
        method = self.sized[name].method
        with suppress(InputError):  # if the stored sizes do not suit it, another key differs too
            method = self.sized[name].settled_like(stored)
        changed_file = changed_import(method.training_plugins(), stored.imports)
        return changed_file or stored.difference(method.spec, method.task.cls.describe_change)

    def _settle(self, name: str, twin: MethodRecord | None) -> Method:
        """Fill in the options that follow from sizes. A new training is sized for all the methods that share it."""
        sized = self.sized[name]
        if twin is None:
            tests = [self.sized[other].test for other in self.sharing[self.training_of[name]]]
            method = sized.method.settle(sized.train, reduce(or_, tests))
        else:
            method = sized.settled_like(twin.spec)
        method = method.settle_tests(sized.test, self.study.origin)
        return with_stored_tests(method, self.plan.begun[name].spec) if name in self.plan.begun else method

    def _check_forecasts(self, name: str, method: Method) -> None:
        tune = self._draft(name).tune
        task = self.sized[name].task
        if tune is not None and tune.by == "forecast":
            with under("tune.by"):
                require_forecast(name, method, task, 'tune.by = "score"')
        elif method.eval.forecast:
            with under("eval.forecast"):
                require_forecast(name, method, task, "eval.forecast = false")

    def _check_resources(self, method: Method, parameters: int, stack: int) -> None:
        check_model(method, self.hardware.device, parameters)
        check_stack(method, stack, parameters, self.hardware)
        if method.train.tensorboard:
            require_extra("tensorboard", "tensorboard", "train.tensorboard")

    def _check_plugins(self, name: str, method: Method, twin: MethodRecord | None) -> tuple[Method, str]:
        """Check the user's classes, unless they have passed as they are.

        Return the method with all the files that its plug-ins use, and the key of the check that it has passed.
        """
        stored = self.plan.stored_manifest.methods
        earlier = twin or stored.get(name)
        method = replace(method, imports=current_imports(method.plugins(), earlier.spec.imports if earlier else {}))
        if not users_parts(method):
            return method, ""
        if check_key(method.spec) not in {record.checked for record in stored.values()}:
            verdict = self.checker.check(method.spec)
            if verdict.fault:
                raise InputError(verdict.fault)
            if verdict.obstacle:
                self.plan.notices.append(f"{name} could not be checked before training: {verdict.obstacle}")
                return method, ""
            known = {file: method.imports.get(file, {}) | used for file, used in verdict.imports.items()}
            method = replace(method, imports=current_imports(method.plugins(), known))
        return method, check_key(method.spec)

    def _with_runs(self, name: str, record: MethodRecord, twin: MethodRecord | None) -> MethodRecord:
        """Name a method's runs: those that the file asks for, and those that have begun."""
        begun = self.plan.begun
        stem = twin.stem if twin else self._new_stem(name, record.spec)
        seeds = set(self._draft(name).seeds)
        for entry in begun[name].runs if name in begun else []:
            run = self.plan.folder.run(entry.run)
            if run.holds_results() or status_of(run).state != "waiting":
                seeds.add(entry.seeds)
        return replace(record, stem=stem, runs=[RunEntry.named(stem, *pair) for pair in sorted(seeds)])

    def _new_stem(self, name: str, spec: RunSpec) -> str:
        """Name a new training after its first method. Trainings that prove equal once they are settled get one name."""
        training = self.training_of[name]
        stem = slug(self.sharing[training][0])
        if any(other.stem == stem for other in self.plan.begun.values()):
            stem += f"-{training[:6]}"
        return self.stems.setdefault(digest(spec.identity()), stem)

    def _threads(self, method: Method, parameters: int, stack: int) -> int:
        """The CPU threads of a run. The count is fixed for each study, so that --jobs cannot change a result."""
        available = self.hardware.cores or count_cores() // self.stack_count
        tokens = stack * method.train.batch_size * method.sizes.train_tokens
        useful = parameters * tokens // _WORK_PER_THREAD
        return method.train.threads or max(min(available, useful), 1)


def _with_origin(record: MethodRecord, draft: MethodDraft, stored: MethodRecord | None) -> MethodRecord:
    """Add what the study file says of a method. A tuned method stays so, even if the file now names its values."""
    tuning = draft.tuning or (stored.tuning if stored else None)
    if tuning is not None:
        require_fresh(draft.seeds, tuning.asked["seeds"])
    scalars = bool | int | float | str
    return replace(
        record,
        swept_from=draft.written_as if draft.swept or draft.entry else "",
        swept={key: value if isinstance(value, scalars) else label(value) for key, value in draft.swept.items()},
        suite=draft.entry,
        tuning=tuning,
        caption=draft.table.get("caption", "").strip(),
    )


def _tracking_warnings(method: Method, twin: MethodRecord | None) -> list[str]:
    """Say where `train.track_lengths` may give no curve, since it neither trains a run again nor sizes a table."""
    lengths = method.train.track_lengths
    warnings = []
    if lengths and twin is not None and twin.spec.train["track_lengths"] != lengths:
        warnings.append("train.track_lengths gives curves only for the steps that are still to be trained")
    if lengths and max(lengths) > max(method.eval.lengths or []):
        longest = max(lengths)
        warnings.append(f"tables and IDs are sized for eval.lengths, so tracking at {longest:,} may be out of range")
    return warnings


def _require_same_imports(plan: Plan) -> None:
    """Refuse a run whose plug-ins used a file that has changed, even a file that only its own training reached."""
    for entry, (planned, *_) in plan.runs().items():
        plugins = planned.method.training_plugins()
        run = plan.folder.run(entry.run)
        config = run.sound_config() if plugins and run.holds_results() else None
        if config is None:
            continue
        known = config.spec.imports
        difference = changed_import(plugins, known)
        if difference:
            raise plan.folder.different_study(f"{entry.run} was trained with {difference}")
        if not config.fingerprint:  # a rebuilt config does not know all that its run has read
            continue
        for name, plugin in plugins.items():
            neighbours = {file for file in plugin.files() if not Path(file).is_absolute()}
            for file in sorted(neighbours - known.get(name, {}).keys()):
                if file in plugin.read_at_import:
                    raise plan.folder.different_study(f"{entry.run} was trained with no {file}, which {name} uses")
                plan.notices.append(f"{name} now reads {file}, which the runs that are trained did not read")
