"""A study's results as Python values: what `run` and `read` return."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from lengthgen.launch import status_of
from lengthgen.methods.defaults import merged_notices
from lengthgen.report.choices import with_caveats
from lengthgen.report.kit.tables import RESULT_COLUMNS, Row, Table
from lengthgen.report.kit.text import as_text
from lengthgen.report.publish import FORECAST_COLUMNS, forecast_rows, result_rows
from lengthgen.report.results import StudyResult, read_study_result
from lengthgen.report.score_tables import verdicts
from lengthgen.store.folders import StudyFolder, trial_path


@dataclass(repr=False)
class Results:
    """What `run` and `read` return."""

    folder: Path
    report: Path
    rows: list[dict[str, Any]]
    """The rows of results.csv, with numbers as numbers and None for an empty cell. Each swept key is a column,
    and so is `suite`."""
    generalizable_length: dict[str, int | None]
    """Each method's generalizable length. It is None unless most runs have learned the training length."""
    failures: dict[str, str]
    """The cause for each run that failed or diverged."""
    queued: list[str] = field(default_factory=list)
    """The runs that were left in Slurm's queue. While there are any, the other fields cover finished runs alone."""
    notices: list[str] = field(default_factory=list)
    """What the command line would have told: warnings, how files were read, and repairs."""
    tuned: dict[str, dict[str, Any]] = field(default_factory=dict)
    """For each tuned method, the value that was chosen for each key."""
    forecasts: list[dict[str, Any]] = field(default_factory=list)
    """With `eval.forecast`: the rows of forecast.csv, in the form of `rows`. None of them was measured."""
    _verdicts: list[Table] = field(default_factory=list, compare=False)

    def __repr__(self) -> str:
        return "\n\n".join([*map(as_text, self._verdicts), *self._remarks()])

    def _repr_html_(self) -> str:
        from lengthgen.report.kit.page import render  # matplotlib is slow to import

        return render("notebook.html", tables=self._verdicts, remarks=self._remarks())

    def _remarks(self) -> list[str]:
        remarks = []
        if self.failures:
            remarks.append(f"{len(self.failures):,} runs did not finish; `failures` says why.")
        if self.queued:
            remarks.append(f"{len(self.queued):,} runs are still in the queue.")
        return [*remarks, f"Report: {self.report}"]


def read(folder: str | Path) -> Results:
    """Read a study's results as `run` returns them, without training or writing anything.

    Args:
        folder: The study's folder.
    """
    study = StudyFolder.open(folder)
    result = read_study_result(study)
    statuses = {name: status_of(run) for name, run in study.runs().items()}
    if result.awaited:
        trials = {trial_path(name): status_of(run) for name, run in study.trials().stored_runs().items()}
        statuses |= {name: status for name, status in trials.items() if status.state != "diverged"}  # those only lose
    unfinished = ("failed", "diverged", "stopped")
    failures = {name: status.detail or status.state for name, status in statuses.items() if status.state in unfinished}
    queued = [name for name, status in statuses.items() if status.state == "queued"]
    warnings = merged_notices({method.name: method.record.warnings for method in result.methods})
    derived = merged_notices({method.name: method.record.derived for method in result.methods})
    return summarize(study, result, failures, queued, warnings + derived)


def summarize(
    folder: StudyFolder, result: StudyResult, failures: dict[str, str], queued: list[str], notices: list[str]
) -> Results:
    return Results(
        folder=folder.path,
        report=folder.report,
        rows=list(_rows(result, RESULT_COLUMNS, result_rows(result))),
        generalizable_length={method.name: method.generalizable_length for method in result.methods},
        failures=failures,
        queued=queued,
        notices=notices + result.notes(),
        tuned={method.name: method.record.tuning.values for method in result.methods if method.record.tuning},
        forecasts=list(_rows(result, FORECAST_COLUMNS, forecast_rows(result))),
        _verdicts=[with_caveats(verdicts(group), group) for group in result.groups()],
    )


def _rows(result: StudyResult, header: Sequence[str], rows: Iterable[Row]) -> Iterator[dict[str, Any]]:
    records = {method.name: method.record for method in result.methods}
    swept = dict.fromkeys(key for record in records.values() for key in record.swept)
    columns = {name: {key: record.value_of(key) for key in swept} for name, record in records.items()}
    if any(record.suite for record in records.values()):
        for name, record in records.items():
            columns[name]["suite"] = record.suite or None
    for values in rows:
        row: dict[str, Any] = dict(zip(header, values, strict=True))
        yield row | columns[row["method"]]
