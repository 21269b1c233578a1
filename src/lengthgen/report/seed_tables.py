"""Tables of how far seeds agree, within a method."""

from typing import NamedTuple

import numpy as np

from lengthgen import stats
from lengthgen.report.kit.tables import NOTHING, Table, count, number
from lengthgen.report.results import OUT_OF_RANGE, MethodResult, RunResult
from lengthgen.report.score_tables import generalizing_share, left_out_of_verdicts, lengths_of, table_by_length


def seeds_by_length(methods: list[MethodResult]) -> Table:
    def text(method: MethodResult, length: int) -> str:
        if length not in method.lengths or length < method.train_length or not method.counted:
            return NOTHING
        return OUT_OF_RANGE if method.out_of_range(length) else generalizing_share(method, length)

    note = "Seeds that pass at this length and at every shorter one, with the 95% Wilson interval."
    if any(map(_shares_seeds, methods)):
        note += " On a grid of seeds, runs share an init or a data order, so intervals here and below are too narrow."
    shortest = min(method.train_length for method in methods)
    lengths = [length for length in lengths_of(methods) if length >= shortest]
    return table_by_length("Seeds that generalize, by length", note, methods, lengths, text)


def _shares_seeds(method: MethodResult) -> bool:
    inits = {run.init_seed for run in method.runs}
    orders = {run.data_seed for run in method.runs}
    return min(len(inits), len(orders)) < len(method.runs)


def _score_text(method: MethodResult, run: RunResult, length: int) -> str:
    if run.diverged:
        return NOTHING
    return OUT_OF_RANGE if method.out_of_range(length) else number(method.value(run, length), method.bounded)


def every_run(methods: list[MethodResult]) -> Table:
    lengths = lengths_of(methods)
    selects = any(method.record.select for method in methods)
    header = ["method", "seeds", "outcome", "passes to", "training, s"]
    if selects:
        header.append("step kept")
    rows = []
    for method in methods:
        for run in method.runs:
            outcome = method.outcome(run)
            if run.status.state in ("failed", "diverged"):
                outcome += f": {run.status.detail}"
            row = [method.name, run.label, outcome, count(method.reach([run])), f"{run.status.seconds:,.0f}"]
            if selects:
                row.append(count(max((entry.step for entry in run.log if entry.kept), default=None)))
            rows.append(row + [_score_text(method, run, length) for length in lengths])
    note = (
        '"never learned" did not pass at the training length; "breaks" did, and failed on longer inputs. '
        "A diverged run counts as the worst score. Failed and unfinished runs are left out of every statistic."
        + left_out_of_verdicts(methods)
    )
    return Table("Every run", note, [*header, *map(count, lengths)], rows, words=(0, 1, 2))


def extremes(methods: list[MethodResult]) -> Table:
    lengths = lengths_of(methods)
    rows = []
    for method in methods:
        ranked = method.ranked()
        if len(ranked) < 3:
            continue
        for rank, run in (("best", ranked[-1]), ("median", ranked[(len(ranked) - 1) // 2]), ("worst", ranked[0])):
            rows.append([method.name, rank, run.label, *(_score_text(method, run, length) for length in lengths)])
    note = "Ranked by the mean score past the training length. The best is picked on these scores, so it overstates."
    header = ["method", "rank", "seeds", *map(count, lengths)]
    return Table("Best, median and worst seed", note, header, rows, words=(0, 1, 2))


class SeedGrid(NamedTuple):
    """A method's scores at one length, with a row for each init seed and a column for each data seed."""

    length: int
    inits: list[int]
    orders: list[int]
    scores: np.ndarray


def grids_of(method: MethodResult) -> list[SeedGrid]:
    """The grid at each length where every init seed has a finite score with every data seed."""
    runs = {(run.init_seed, run.data_seed): run for run in method.counted}
    inits = sorted({init for init, _ in runs})
    orders = sorted({order for _, order in runs})
    if min(len(inits), len(orders)) < 2 or len(runs) < len(inits) * len(orders):
        return []
    grids = []
    for length in method.lengths:
        scores = np.array([[method.value(runs[init, order], length) for order in orders] for init in inits], float)
        if np.isfinite(scores).all():
            grids.append(SeedGrid(length, inits, orders, scores))
    return grids


def variance(methods: list[MethodResult]) -> Table:
    rows = []
    for method in methods:
        for length, _, _, scores in grids_of(method):
            shares = stats.variance_shares(scores)
            if shares is None:
                continue
            enough_seeds = min(scores.shape) >= stats.SMALLEST_GRID
            cells = [f"{share:.0%}" if enough_seeds else NOTHING for share in shares]
            ends = [number(scores.min(), method.bounded), number(scores.max(), method.bounded)]
            rows.append([method.name, count(length), *ends, *cells])
    note = (
        'Random-effects estimates from the init × data-order grid. "Their interplay" includes the noise of the test '
        "sample."
    )
    if any(row[-1] == NOTHING for row in rows):
        note += f" A grid with under {stats.SMALLEST_GRID} seeds of either kind has too few seeds to tell the shares."
    header = ["method", "length", "lowest", "highest", "init", "data order", "their interplay"]
    return Table("Where the variance between seeds comes from", note, header, rows)
