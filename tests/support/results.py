"""Makes up results whose verdicts are known."""

from dataclasses import fields
from pathlib import Path

from lengthgen.report.results import MethodResult, RunResult
from lengthgen.store.run_folder import RunFolder
from lengthgen.store.run_records import LengthScores, RunScores, RunStatus
from lengthgen.store.run_spec import RunSpec
from lengthgen.store.study_records import MethodRecord

LENGTHS = (10, 20, 40)


def made_up_method(curves, metric="exact_match", name="m", seeds=None):
    """A run for each curve: its scores at LENGTHS, with None for out of range, or else its state."""
    spec = RunSpec(**{field.name: {} for field in fields(RunSpec)})
    spec.task.update(train_length=10, held_out=0.1, bos=True)
    spec.train.update(select=None)
    spec.eval.update(threshold=0.95, tolerance=0.1, split="test", examples=0)
    spec.tests.update(shifts={})
    record = MethodRecord(spec, [(length, None) for length in LENGTHS], metric, "digits", None, [], 0, [], [])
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
