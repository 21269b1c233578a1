"""Takes a study from its file to its report."""

import tempfile
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from lengthgen.config.options import OptionTable
from lengthgen.errors import InputError
from lengthgen.execution.launcher import Launcher, Outcomes
from lengthgen.execution.listener import StudyListener
from lengthgen.execution.local import LocalLauncher
from lengthgen.execution.slurm import SlurmLauncher
from lengthgen.execution.slurm_task import PrintingListener
from lengthgen.execution.torchrun import TorchrunLauncher
from lengthgen.report.publish import publish_study
from lengthgen.report.results import StudyResult, read_study_result
from lengthgen.report.summary import Results, summarize
from lengthgen.store.folders import StudyFolder, trial_path
from lengthgen.study.estimate import TimeEstimate, estimate
from lengthgen.study.file import Overrides, StudyFile, read_again, read_study
from lengthgen.study.plan import StudyPlan
from lengthgen.study.tuning import Tuner

_SECONDS_FOR_A_JOB = 120
"""How long to wait for the folder while the last trial's job, or another command, sends the winners."""
_Sent = tuple[OptionTable, str, str, str]


class _NoticeLog(StudyListener):
    def __init__(self) -> None:
        self.notices: list[str] = []

    def notice(self, text: str) -> None:
        self.notices.append(text)

    repaired = notice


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
) -> Results:
    """Train, evaluate and report. Called again, it resumes and adds only what is missing.

    Args:
        study: A study file, the name of a built-in recipe, or a dict with the keys of a study file.
        overrides: Such as `["train.steps=500"]` or `{"train.steps": 500}`.
        out: The study's folder.
        methods: Run only these.
        jobs: Runs at once. By default one a core or GPU.
        device: "auto", "cpu", "cuda", "cuda:N" or "mps".
        slurm: Send the runs to Slurm, as the study's [slurm] section says. The last job writes the report.
        wait: With `slurm`, return only when the jobs have ended.
    """
    file, folder = read_study(study, overrides), StudyFolder(Path(out).expanduser())
    launcher = choose_launcher(file, jobs=jobs, device=device, slurm=slurm, wait=wait)
    outcome = run_study(file, folder, [methods] if isinstance(methods, str) else methods, launcher, log := _NoticeLog())
    return summarize(folder, outcome.result, outcome.failures, outcome.queued, log.notices)


def choose_launcher(
    study: StudyFile, *, jobs: int | None, device: str, slurm: bool = False, wait: bool = False, torchrun: bool = False
) -> Launcher:
    """Pick the way to launch that the arguments ask for. `torchrun` says that this process is one of its ranks."""
    if slurm:
        if jobs is not None or device != "auto":
            raise InputError("with --slurm, set slurm.at_once and slurm.gpus in place of --jobs and --device")
        return SlurmLauncher(study.slurm, wait)
    return TorchrunLauncher(device) if torchrun else LocalLauncher(device, jobs)


class StudyOutcome(NamedTuple):
    """Where a study stands when its launcher returns."""

    result: StudyResult
    failures: dict[str, str]
    """The cause for each run that ended without finishing."""
    queued: list[str]


def run_study(
    study: StudyFile, folder: StudyFolder, methods: Sequence[str] | None, launcher: Launcher, listener: StudyListener
) -> StudyOutcome:
    """Tune the study, launch the runs that it lacks, and write its report unless some are left in a queue."""
    told: set[str] = set()
    if any(draft.tune for draft in study.methods.values()):
        trials = _run_trials(study, folder, methods, launcher, listener, told)
        if queued := [trial_path(name) for name, status in trials.items() if status.state == "queued"]:
            return StudyOutcome(read_study_result(folder), {}, queued)
    return _run_methods(study, folder, methods, launcher, listener, told)


def _run_trials(
    study: StudyFile,
    folder: StudyFolder,
    methods: Sequence[str] | None,
    launcher: Launcher,
    listener: StudyListener,
    told: set[str],
) -> Outcomes:
    """Launch the trials that the study lacks, once the runs that will follow them have passed their checks too."""
    with folder.claimed():
        if not (tuner := Tuner(study, folder, methods)).undecided:
            return {}
        launcher.check(folder)
        notices = StudyPlan(tuner.study(), folder, methods, launcher.hardware).notices()
        plan = tuner.plan_trials(launcher.hardware)
        tuner.announce()
        _commit(plan, [*notices, f"tuning {', '.join(tuner.undecided)}"], listener, told)
        outcomes = launcher.launch_stage(plan, listener, partial(after_trials, *_sent(study, folder), methods))
    return launcher.follow(plan, outcomes, listener) if _any_queued(outcomes) else outcomes


def after_trials(study: _Sent, out: str, methods: Sequence[str] | None) -> None:
    """Send the winners to Slurm, from the job of the last trial. Queued jobs name this function in their pickles."""
    after_sources(study, out, methods, None)


def after_sources(study: _Sent, out: str, methods: Sequence[str] | None, awaiting: list[str] | None) -> None:
    """As `after_trials`, for the methods that were `awaiting` the runs that they start from."""
    table, label, name, origin = study
    file = read_again(table, label, name, Path(origin))
    launcher = SlurmLauncher(file.slurm, wait=False)
    _run_methods(file, StudyFolder(Path(out)), methods, launcher, PrintingListener(), set(), awaiting)


def _sent(study: StudyFile, folder: StudyFolder) -> tuple[_Sent, str]:
    """What a queued job needs to read a study again and to find its folder."""
    return (study.table, study.label, study.name, str(study.origin)), str(folder.path.resolve())


def _run_methods(
    study: StudyFile,
    folder: StudyFolder,
    methods: Sequence[str] | None,
    launcher: Launcher,
    listener: StudyListener,
    told: set[str],
    only: list[str] | None = None,
) -> StudyOutcome:
    """Launch the runs of every method that has its settings, and then of those that start from them.

    `only` names the methods that were left waiting, so that what has failed is not launched again.
    """
    staged = only is not None or any(draft.tune for draft in study.methods.values())
    with folder.claimed(_SECONDS_FOR_A_JOB) if staged and isinstance(launcher, SlurmLauncher) else folder.claimed():
        launcher.check(folder)
        choices = (tuner := Tuner(study, folder, methods)).choose()
        plan = StudyPlan(tuner.study(), folder, tuner.decided, launcher.hardware) if tuner.decided else None
        awaiting, outcomes = plan.awaiting if plan else {}, {}
        ready = [name for name in tuner.decided if name not in awaiting and (only is None or name in only)]
        if plan is not None and ready:
            plan = plan if ready == tuner.decided else StudyPlan(tuner.study(), folder, ready, launcher.hardware)
            _commit(plan, [*choices, *plan.notices()], listener, told)
            afterwards = partial(after_sources, *_sent(study, folder), methods, list(awaiting))
            outcomes = (
                launcher.launch_stage(plan, listener, afterwards) if awaiting else launcher.launch(plan, listener)
            )
        if not (goes_on := bool(awaiting and ready)):
            launcher.close()
        failures = tuner.failures | {
            run: f"it starts from {source}, which has no weights, so no run of {name} was trained"
            for name, runs in awaiting.items()
            for run, source in runs.items()
            if not goes_on
        }
        if not (goes_on or _any_queued(outcomes)):
            return _conclude(folder, outcomes, failures)
    if plan is not None and _any_queued(outcomes):
        outcomes = launcher.follow(plan, outcomes, listener)
    if not goes_on or _any_queued(outcomes):
        return _conclude(folder, outcomes, failures)
    later = _run_methods(study, folder, methods, launcher, listener, told, list(awaiting))
    return later._replace(failures=later.failures | _failures(outcomes))


def _commit(plan: StudyPlan, notices: list[str], listener: StudyListener, told: set[str]) -> None:
    """Write a plan to its folder, and pass on the notices that have not been `told` yet."""
    plan.commit()
    for notice in notices:
        if notice not in told:
            listener.notice(notice)
    told.update(notices)
    for repair in plan.repairs():
        listener.repaired(repair)


def _any_queued(outcomes: Outcomes) -> bool:
    return any(status.state == "queued" for status in outcomes.values())


def _failures(outcomes: Outcomes) -> dict[str, str]:
    ended = ((name, status) for name, status in outcomes.items() if status.state not in ("done", "queued"))
    return {name: status.detail or status.state for name, status in ended}


def _conclude(folder: StudyFolder, outcomes: Outcomes, earlier: dict[str, str]) -> StudyOutcome:
    """Sort the runs' outcomes, and write the report if none is still queued."""
    queued = [name for name, status in outcomes.items() if status.state == "queued"]
    failures = earlier | _failures(outcomes)
    return StudyOutcome(read_study_result(folder) if queued else publish_study(folder), failures, queued)


class DryRun(NamedTuple):
    """What a study would cost on this machine."""

    methods: list[TimeEstimate]
    runs: int
    """How many runs are still to do."""
    seconds: float
    notices: list[str]


def dry_run(study: StudyFile, out: Path | None, methods: Sequence[str] | None, launcher: LocalLauncher) -> DryRun:
    """Check the study and estimate its time, without training. `out` is only read."""
    with tempfile.TemporaryDirectory(prefix="lengthgen-") as scratch:
        folder = StudyFolder(out or Path(scratch))
        folder.corpora = Path(scratch) / "corpus"
        tuner = Tuner(study, folder, methods)
        plan = StudyPlan(tuner.study(), folder, methods, launcher.hardware)
        total = DryRun([], 0, 0.0, plan.notices())
        for each in [tuner.plan_trials(launcher.hardware), plan] if tuner.undecided else [plan]:
            (estimates, seconds), runs = estimate(each), len(each.pending())
            jobs = len(each.stacks())
            seconds *= -(-jobs // launcher.runs_at_once(each)) / max(jobs, 1)
            total = DryRun(total.methods + estimates, total.runs + runs, total.seconds + seconds, total.notices)
    return total
