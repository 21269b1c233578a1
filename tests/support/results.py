"""Makes up results whose verdicts are known."""

from pathlib import Path

from lengthgen.report.results import MethodResult, RunResult
from lengthgen.store.run_folder import RunFolder
from lengthgen.store.run_records import LengthScores, RunScores, RunStatus
from lengthgen.store.study_records import MethodRecord, TrainingRecord

LENGTHS = (10, 20, 40)


def made_up_method(curves, metric="exact_match", name="m", seeds=None):
    """A run for each curve: its scores at LENGTHS, with None for out of range, or else its state."""
    training = TrainingRecord({"train_length": 10}, {}, [], {}, {}, {}, data={}, levels=1, extent={}, code={})
    limits, sizes = {"threshold": 0.95, "tolerance": 0.1}, [(length, None) for length in LENGTHS]
    record = MethodRecord(training, limits, {"exam": {}}, sizes, metric, "digits", None, 0, [], [])
    runs = []
    for n, curve in enumerate(curves):
        scores = RunScores({})
        for length, value in zip(LENGTHS, () if isinstance(curve, str) else curve, strict=False):
            cell = (
                LengthScores(length, out_of_range="too long")
                if value is None
                else LengthScores(length, metrics={metric: value}, baseline=20)
            )
            scores.cells[length, None] = cell
        status = RunStatus(curve if isinstance(curve, str) else "done")
        runs.append(RunResult(*(seeds[n] if seeds else (n, n)), RunFolder(Path("none")), status, scores))
    return MethodResult(name, record, runs)
