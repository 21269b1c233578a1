"""Commands on whole studies."""

from collections import Counter
from collections.abc import Container
from pathlib import Path
from typing import TYPE_CHECKING

from lengthgen.cli.flags import Device, Jobs
from lengthgen.cli.probes import show_probe
from lengthgen.errors import InputError, NoRuleError
from lengthgen.metrics import in_report_order

if TYPE_CHECKING:
    from lengthgen.report.results import StudyResult
    from lengthgen.store.folders import StudyFolder
    from lengthgen.study.estimate import DryRun

DEMOS = {"text": "demo-text", "addition": "demo-addition"}


def demo(*, out: Path = Path("out/demo"), jobs: Jobs = None, device: Device = "auto") -> int:
    """Run the built-in quick studies, on text and on addition.

    Args:
        out: The folder for both studies.
    """
    codes = [run(recipe, out=out / name, jobs=jobs, device=device) for name, recipe in DEMOS.items()]
    print("Open the reports:", *(out / name / "report.html" for name in DEMOS), sep="\n  ")
    return max(codes)


def run(
    study: str,
    /,
    *overrides: str,
    out: Path | None = None,
    methods: str | None = None,
    jobs: Jobs = None,
    device: Device = "auto",
    dry_run: bool = False,
    slurm: bool = False,
    wait: bool = False,
) -> int:
    """Train, evaluate and report. Run again, it resumes and adds only what is missing.

    Args:
        study: A study file, or a recipe from `lengthgen list recipes`.
        overrides: KEY=VALUE, where VALUE is TOML: train.steps=500, seeds=[7].
        out: The study's folder. By default out/NAME.
        methods: Run only these, separated by commas.
        dry_run: Check the study and show its runs, parameters and time, without training.
        slurm: Send the runs to Slurm, as the study's [slurm] section says. The last job writes the report.
        wait: With --slurm, follow the jobs until they end. Ctrl-C leaves them running.
    """
    from lengthgen.cli.terminal import say
    from lengthgen.launch import choose_launcher
    from lengthgen.store.files import slug
    from lengthgen.store.folders import StudyFolder
    from lengthgen.study.file import read_study

    file = read_study(study, overrides)  # a mistake in it is told before torch is imported
    folder = StudyFolder((out or Path("out") / slug(file.name)).expanduser())
    chosen = file.select(_split_names(methods, file.methods))

    from lengthgen.launch.local import LocalLauncher
    from lengthgen.launch.torchrun import TorchrunLauncher
    from lengthgen.study import estimate
    from lengthgen.study.progress import StudyProgress
    from lengthgen.study.stages import run_study
    from lengthgen.training.distributed import DistributedGroup

    if dry_run:
        _show_estimate(estimate.dry_run(file, out and folder.path, chosen, LocalLauncher(device, jobs)))
        return 0
    torchrun = DistributedGroup.is_launched()
    launcher = choose_launcher(file.slurm, jobs=jobs, device=device, slurm=slurm, wait=wait, torchrun=torchrun)
    if isinstance(launcher, TorchrunLauncher) and not launcher.group.is_main:
        return 0 if launcher.assist(folder) else 1
    with StudyProgress() as progress:
        outcome = run_study(file, folder, chosen, launcher, progress)
    if not outcome.queued:
        show_result(outcome.result)
        print(f"Report: {folder.report}\n")
    for name, cause in outcome.failures.items():
        path = folder.path / name if "/" in name else folder.run(name).path  # a trial is named by its path
        say(f"{path}: {cause}")
    if outcome.failures:
        say("Run the same command again to retry these runs. Each run's output.log has the details.")
    return 1 if outcome.failures else 0


def _split_names(methods: str | None, known: Container[str]) -> list[str] | None:
    """Split the value of --methods at its commas, unless it is one method's name."""
    if methods is None:
        return None
    return [methods] if methods in known else [name.strip() for name in methods.split(",") if name.strip()]


def discover(
    pairs: Path,
    /,
    *overrides: str,
    out: Path | None = None,
    oracle: str | None = None,
    prompt_field: str = "prompt",
    answer_field: str = "answer",
    jobs: Jobs = None,
    device: Device = "auto",
) -> int:
    """Find which characters decide each character of your answers, and train a model that reads those.

    Args:
        pairs: A JSON Lines or CSV file of prompts and answers, such as 653 + 49 and 702.
        overrides: KEY=VALUE, to change the study: seeds=5, train.steps=8000.
        out: The study's folder. By default out/NAME, after the file.
        oracle: FILE.py:FUNCTION, from a prompt to its answer. It fills the pairs' gaps, and tests at length 1,000.
        prompt_field: The column or key of the prompt.
        answer_field: The column or key of the answer.
    """
    from lengthgen.cli.terminal import say
    from lengthgen.data.pair_files import Fields
    from lengthgen.discovery.study import STUDY, prepare
    from lengthgen.store.files import slug

    out = (out or Path("out") / slug(pairs.stem)).expanduser()
    try:
        text, *notices = prepare(pairs, out, Fields(prompt_field, answer_field), oracle, overrides)
    except NoRuleError as error:
        print(error)
        return 1
    for notice in notices:
        say(notice)
    print(text, end="\n\n", flush=True)
    return run(str(out / STUDY), *overrides, out=out, jobs=jobs, device=device)


def status(folder: Path, /) -> None:
    """Show the progress of a study, also while it runs.

    Args:
        folder: The study's folder.
    """
    from lengthgen.store.folders import StudyFolder
    from lengthgen.store.probe_folder import ProbeFolder

    probe = ProbeFolder(folder.expanduser())
    if probe.manifest_file.is_file():
        stored = len(list(probe.path.glob("measurements/*.json")))
        return print(f"A probe of {probe.manifest().model}, with {stored:,} measurements stored.")
    study = StudyFolder.open(folder)
    if study.manifest().tuning and study.trials().manifest_file.is_file():
        _show_status(study.trials())
    _show_status(study)


def _show_status(study: "StudyFolder") -> None:
    from lengthgen.cli.terminal import show_table
    from lengthgen.launch import status_of
    from lengthgen.report.kit.tables import NOTHING, Table, duration

    manifest = study.manifest()
    steps = {entry.run: record.steps for record in manifest.methods.values() for entry in record.runs}
    statuses = {name: status_of(study.run(name)) for name in steps}
    rows = []
    for name, now in statuses.items():
        step = f"{now.step:,} of {steps[name]:,}"
        loss = NOTHING if now.loss is None else f"{now.loss:.4g}"
        left = duration(now.seconds / now.step * (steps[name] - now.step)) if 0 < now.step < steps[name] else NOTHING
        rows.append([name, now.state, step, loss, duration(now.seconds), left, now.detail])
    counts = Counter(now.state for now in statuses.values())
    title = f"{manifest.name}: tuning trials" if study.holds_trials else manifest.name
    note = ", ".join(f"{count} {state}" for state, count in counts.items())
    show_table(Table(title, note, ["run", "state", "step", "loss", "trained", "left", ""], rows, (0, 1, 6)))


def report(folder: Path, /, *, methods: str | None = None, baseline: str | None = None) -> None:
    """Make results.csv, the figures, the LaTeX tables and the report again from what is stored.

    Args:
        folder: The folder of a study or a probe.
        methods: Show only these of a study's, separated by commas. The CSV files keep all.
        baseline: Compare the others with this method alone.
    """
    from lengthgen.report.publish import publish_study
    from lengthgen.store.folders import StudyFolder
    from lengthgen.store.probe_folder import ProbeFolder

    probe = ProbeFolder(folder.expanduser())
    if probe.manifest_file.is_file():
        if methods is not None or baseline is not None:
            raise InputError(f"{folder} is a probe, and --methods and --baseline are for studies")
        return show_probe(probe)
    study = StudyFolder.open(folder)
    show_result(publish_study(study, _split_names(methods, study.manifest().methods), baseline))
    print(f"Report: {study.report}")


def show_result(result: "StudyResult") -> None:
    from lengthgen.cli.terminal import say, show_table
    from lengthgen.report import choices, comparisons, diagnoses, score_tables, study_forecasts
    from lengthgen.report.page import font_notes

    for group in result.groups():
        measured = in_report_order(name for method in group for name in method.measured)
        metrics = [name for name in measured if name.partition("@")[0] in (group[0].metric, "exact_match_hard")]
        tables = [score_tables.scores(group, metric) for metric in metrics]
        tables += [score_tables.verdicts(group), diagnoses.readings(group)]
        tables += study_forecasts.tables(group)[:2]  # the causes are left to the page
        if result.baseline is not None:
            tables += [compare(group, result.baseline) for compare in (comparisons.seeds_won, comparisons.differences)]
        for place, table in enumerate(tables):
            show_table(choices.with_caveats(table, group, captions=place == 0))
        show_table(choices.tuning(group))
    for note in [*result.notes(), *font_notes(result)]:
        say(note)


def _show_estimate(estimate: "DryRun") -> None:
    from lengthgen.cli.terminal import say, show_table
    from lengthgen.report.kit.tables import Table, duration

    for notice in estimate.notices:
        say(notice)
    rows = []
    for row in estimate.methods.values():
        runs = f"{row.runs}, {row.stack} to a stack" if row.stack > 1 else str(row.runs)
        training = duration(row.training) if row.training else "shared or done"
        rows.append([row.method, runs, f"{row.parameters:,}", training, duration(row.scoring)])
    show_table(Table("Dry run", "", ["method", "runs", "parameters", "training per run", "scoring per run"], rows))
    noun = "run" if estimate.runs == 1 else "runs"
    print(f"{estimate.runs} {noun} to do, in about {duration(estimate.seconds)} on this machine.")
