"""Searches for the exact length at which a trained run stops passing."""

from dataclasses import dataclass, replace

from lengthgen.errors import InputError
from lengthgen.report.results import run_result
from lengthgen.runs.measuring import RunMeasurer
from lengthgen.store.run_records import LengthScores
from lengthgen.tasks import Size


@dataclass
class BreakSearch:
    """The scores that a search took. No length that has a test lies between `passed` and `failed`."""

    tried: list[LengthScores]
    passed: LengthScores | None = None
    failed: LengthScores | None = None

    def verdict(self, unit: str) -> str:
        if self.failed is None:
            return f"It passes every test up to {self.tried[-1].length:,} {unit}. Give longer --lengths to search on."
        if self.passed is None:
            return f"It fails at its training length, {self.failed.length:,} {unit}."
        fails = "is out of range" if self.failed.out_of_range else "fails"
        text = f"It passes at {self.passed.length:,} {unit}, and {fails} at {self.failed.length:,}."
        if self.passed.too_close or self.failed.too_close:
            text += " There the score is too close to the threshold to be sure, so other examples may move the break."
        return text


def find_break(measurer: RunMeasurer) -> BreakSearch:
    """Go up the evaluator's lengths to the first that fails, and then halve the gap below it.

    The lengths of the halving differ from run to run, so their scores are not stored.
    """
    stored = measurer.stored
    trained = stored.task.config.train_length
    measurer.score([Size(trained)])
    scores = replace(measurer.scores, cells=dict(measurer.scores.cells))
    (method,) = run_result(stored.folder, {stored.name: stored.record}, {stored.name: scores}).methods
    search = BreakSearch([])

    def judge(cell: LengthScores) -> None:
        scores.cells[cell.length, None] = cell
        search.tried.append(cell)
        if method.merit(method.runs[0], cell.length) > 0:
            search.passed = cell
        else:
            search.failed = cell

    for length in [trained, *(length for length in measurer.evaluator.lengths if length > trained)]:
        measurer.score([Size(length)])
        judge(measurer.scores.cells[Size(length)])
        if search.failed:
            break
    if search.passed is None or search.failed is None:
        return search
    same_tests = measurer.evaluator.config.model_dump(include={"examples", "targets", "context"})
    open_lengths = list(range(search.passed.length + 1, search.failed.length))
    while open_lengths:
        length = open_lengths.pop(len(open_lengths) // 2)
        try:
            evaluator = stored.evaluator(measurer.device, lengths=[length], **same_tests)
        except InputError:  # a file of pairs may have none of this length
            continue
        judge(evaluator.score(measurer.model, Size(length)))
        open_lengths = [each for each in open_lengths if search.passed.length < each < search.failed.length]
    search.tried.sort(key=lambda cell: cell.length)
    return search
