"""Takes a study from its file to its report, one stage after another."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from lengthgen.config.options import OptionTable
from lengthgen.devices import Hardware
from lengthgen.launch import choose_launcher
from lengthgen.launch.launcher import Launcher, StudyListener, Work
from lengthgen.report.kit.progress import in_notebook
from lengthgen.report.publish import publish_study
from lengthgen.report.results import StudyResult, read_study_result
from lengthgen.store.folders import StudyFolder, trial_path
from lengthgen.store.records import dump_record
from lengthgen.study.file import Overrides, StudyFile, read_study
from lengthgen.study.plan import Plan
from lengthgen.study.progress import StudyProgress
from lengthgen.study.summary import Results, summarize
from lengthgen.study.tuning import Tuner


def run(
    study: str | Path | Mapping[str, Any],
    overrides: Overrides = (),
    *,
    out: str | Path,
    methods: Sequence[str] | None = None,
    jobs: int | None = None,
    device: str = "auto",
    slurm: bool = False,
    wait: bool = False,
    progress: bool | None = None,
) -> Results:
    """Train, evaluate and report. Called again, it resumes and adds only what is missing.

    Args:
        study: A study file, the name of a built-in recipe, or a dict with the keys of a study file.
        overrides: Such as `["train.steps=500"]` or `{"train.steps": 500}`.
        out: The study's folder.
        methods: Run only these.
        jobs: Runs at once. By default one per core or GPU.
        device: "auto", "cpu", "cuda", "cuda:N" or "mps".
        slurm: Send the runs to Slurm, as the study's [slurm] section says. The last job writes the report.
        wait: With `slurm`, return only when the jobs have ended.
        progress: Show progress and notices as the command does. By default only in a notebook.
    """
    file = read_study(study, overrides)
    folder = StudyFolder(Path(out).expanduser())
    chosen = file.select([methods] if isinstance(methods, str) else methods)
    launcher = choose_launcher(file.slurm, jobs=jobs, device=device, slurm=slurm, wait=wait)
    is_shown = in_notebook() if progress is None else progress
    with ExitStack() as shown:
        log = shown.enter_context(_ShownNoticeLog()) if is_shown else _NoticeLog()
        outcome = run_study(file, folder, chosen, launcher, log)
    return summarize(folder, outcome.result, outcome.failures, outcome.queued, log.notices)


class _NoticeLog(StudyListener):
    def __init__(self) -> None:
        self.notices: list[str] = []

    def notice(self, text: str) -> None:
        self.notices.append(text)


class _ShownNoticeLog(StudyProgress):
    def __init__(self) -> None:
        super().__init__()
        self.notices: list[str] = []

    def notice(self, text: str) -> None:
        self.notices.append(text)
        super().notice(text)


@dataclass
class Stage:
    """Runs that can go at the same time, once those of the earlier stages have ended."""

    methods: list[str]
    are_trials: bool = False


@dataclass
class StudyOutcome:
    """Where a study stands when its command returns."""

    result: StudyResult
    failures: dict[str, str]
    """The cause for each run that ended without finishing."""
    queued: list[str]


@dataclass
class Command:
    """A call of `run_study` as data. It holds the study's keys, since the file may change while jobs wait."""

    label: str
    origin: Path
    name: str
    overrides: OptionTable
    table: OptionTable
    out: Path
    methods: list[str]
    first_stage: int

    @classmethod
    def of(cls, study: StudyFile, folder: StudyFolder, chosen: Sequence[str], first_stage: int) -> Self:
        keys = study.label, study.origin, study.name, study.overrides, study.table
        return cls(*keys, folder.path.resolve(), list(chosen), first_stage)


def stages_of(study: StudyFile, chosen: Sequence[str]) -> list[Stage]:
    """The trials of the tuned methods, then the methods, then those that start from them, and so on."""
    depths: dict[str, int] = {}
    for name in chosen:
        depths[name] = depths.get(study.source_of(name) or "", -1) + 1
    stages = [Stage([name for name in chosen if depths[name] == depth]) for depth in sorted(set(depths.values()))]
    tuned = [name for name in chosen if study.methods[name].tune]
    return [Stage(tuned, are_trials=True), *stages] if tuned else stages


def run_study(
    study: StudyFile,
    folder: StudyFolder,
    chosen: Sequence[str],
    launcher: Launcher,
    listener: StudyListener,
    first_stage: int = 0,
) -> StudyOutcome:
    """Launch the runs that each stage lacks, and write the report unless some runs are left in a queue."""
    failures: dict[str, str] = {}
    told: set[str] = set()
    is_idle = True
    if first_stage == 0 and folder.manifest_file.exists():  # a chain of jobs is not broken off for its report's sake
        folder.refuse_if_foreign()
    remaining = stages_of(study, chosen)[first_stage:]
    for number, stage in enumerate(remaining, first_stage):
        with folder.claimed(launcher.lock_seconds):
            launcher.check(folder)
            tuner = Tuner(study, folder, chosen)
            if stage.are_trials and not tuner.undecided:
                continue
            plan, work = _commit_stage(stage, tuner, launcher.hardware)
            failures |= tuner.failures | _without_sources(stage, plan)
            _tell(plan, listener, told)
            if not work.stacks:
                continue
            is_idle = False
            work.sequel = dump_record(Command.of(study, folder, chosen, first_stage=number + 1))
            outcomes = launcher.launch(work, listener)
        outcomes = launcher.follow(work, outcomes, listener)

        unfinished = {name: status for name, status in outcomes.items() if status.state != "done"}
        queued = [name for name, status in unfinished.items() if status.state == "queued"]
        if queued:
            names = list(map(trial_path, queued)) if stage.are_trials else queued
            return StudyOutcome(read_study_result(folder), failures, names)
        if not stage.are_trials:  # a trial may diverge and only lose, so the tuner says which of them count
            failures |= {name: status.detail or status.state for name, status in unfinished.items()}
    launcher.close()
    if is_idle:
        listener.begin([], 0)
    with folder.claimed(launcher.lock_seconds):
        return StudyOutcome(publish_study(folder), failures, [])


def _commit_stage(stage: Stage, tuner: Tuner, hardware: Hardware) -> tuple[Plan, Work]:
    """Write a stage's runs to the folder. All chosen methods are checked first, so no mistake waits for its stage."""
    if stage.are_trials:
        plan = tuner.plan_trials(tuner.plan_methods(hardware), hardware)
        tuner.record_undecided()
        return plan, plan.commit(plan.ready())
    tuner.choose()
    plan = tuner.plan_methods(hardware)
    return plan, plan.commit([name for name in plan.ready() if name in stage.methods])


def _without_sources(stage: Stage, plan: Plan) -> dict[str, str]:
    """The cause for each run of a stage that cannot start, since an earlier stage has not made its first weights."""
    return {
        run: f"it starts from {source}, which has no weights, so no run of {name} was trained"
        for name, planned in plan.methods.items()
        if name in stage.methods
        for run, source in planned.missing_sources.items()
    }


def _tell(plan: Plan, listener: StudyListener, told: set[str]) -> None:
    """Pass on a plan's repairs, and those of its notices that an earlier stage has not `told`."""
    for notice in plan.notices:
        if notice not in told:
            told.add(notice)
            listener.notice(notice)
    for repair in plan.repairs:
        listener.repaired(repair)
