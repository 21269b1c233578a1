"""A study's results as Python values: what `run` and `read` return."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from lengthgen.report.kit.sheets import RESULT_COLUMNS
from lengthgen.report.results import StudyResult, read_study_result
from lengthgen.report.sheets import result_rows
from lengthgen.store.folders import StudyFolder, trial_path


@dataclass
class Results:
    """What `run` and `read` return."""

    folder: Path
    report: Path
    rows: list[dict[str, Any]]
    """The rows of results.csv, with numbers as numbers and None for an empty cell. Each swept key is a column,
    and so is `suite`."""
    generalizable_length: dict[str, int | None]
    """Each method's generalizable length. It is None where the median run did not learn the training length."""
    failures: dict[str, str]
    """The cause for each run that failed or diverged."""
    queued: list[str] = field(default_factory=list)
    """The runs that were left in Slurm's queue. While there are any, the other fields cover finished runs alone."""
    notices: list[str] = field(default_factory=list)
    """What the command line would have told: warnings, how files were read, and repairs."""
    tuned: dict[str, dict[str, Any]] = field(default_factory=dict)
    """For each tuned method, the value that was chosen for each key."""


def read(folder: str | Path) -> Results:
    """Read a study's results as `run` returns them, without training or writing anything.

    Args:
        folder: The study's folder.
    """
    study = StudyFolder.open(folder)
    result = read_study_result(study)
    states = {run.folder.path.name: run.status for method in result.methods for run in method.runs}
    trials = study.trials().stored_runs() if result.awaited else {}
    states |= {trial_path(name): run.status() for name, run in trials.items() if run.status().state != "diverged"}
    ended = ("failed", "diverged", "stopped")
    failures = {name: status.detail or status.state for name, status in states.items() if status.state in ended}
    queued = [name for name, status in states.items() if status.state == "queued"]
    warnings = [f"{method.name}: {warning}" for method in result.methods for warning in method.record.warnings]
    return summarize(study, result, failures, queued, warnings)


def summarize(
    folder: StudyFolder, result: StudyResult, failures: dict[str, str], queued: list[str], notices: list[str]
) -> Results:
    reach = {method.name: method.generalizable_length for method in result.methods}
    tuned = {method.name: tuning.values for method in result.methods if (tuning := method.record.tuning)}
    return Results(
        folder.path, folder.report, list(_rows(result)), reach, failures, queued, notices + result.notes(), tuned
    )


def _rows(result: StudyResult) -> Iterator[dict[str, Any]]:
    keys = dict.fromkeys(key for method in result.methods for key in method.record.swept)
    values = {method.name: {key: method.record.value_of(key) for key in keys} for method in result.methods}
    for method in result.methods if any(method.record.suite for method in result.methods) else []:
        values[method.name]["suite"] = method.record.suite or None
    for row in result_rows(result):
        yield dict(zip(RESULT_COLUMNS, row, strict=True)) | values[row[0]]
