"""How well each diagnostic tells which runs extrapolate."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby
from statistics import median

from lengthgen import stats
from lengthgen.errors import shorten
from lengthgen.report.kit import style
from lengthgen.report.kit.style import RenderedFigure
from lengthgen.report.kit.tables import NOTHING, Table
from lengthgen.report.results import MethodResult

_FEWEST_METHODS = 4


@dataclass
class _Point:
    """One run's diagnostics, and how much it loses on long inputs."""

    method: int
    """The place of the run's method in the report."""
    outcome: float
    """Higher is worse."""
    diagnostics: dict[str, float]


def prediction(methods: list[MethodResult]) -> list[Table | RenderedFigure]:
    """Rank correlations and a scatter plot, if enough methods were diagnosed."""
    length = _longest_shared_length(methods)
    if length is None:
        return []
    points = [point for place, method in enumerate(methods) for point in _points(method, place, length)]
    if not points:
        return []
    meaning = f"perplexity at {length:,} ÷ at the training length"
    if methods[0].bounded:
        meaning = f"share wrong at {length:,}"
    return [_table(points, meaning), _scatter(methods, points, meaning)]


def _longest_shared_length(methods: list[MethodResult]) -> int | None:
    """The longest length past training that all diagnosed methods have, if there are enough of them to rank."""
    diagnosed = []
    for method in methods:
        lengths = {n for n in method.lengths if n > method.train_length and method.values(n, "resolution")}
        if lengths:
            diagnosed.append(lengths)
    if len(diagnosed) < _FEWEST_METHODS:
        return None
    return max(set.intersection(*diagnosed), default=None)


def _points(method: MethodResult, place: int, length: int) -> Iterator[_Point]:
    for run in method.counted:
        short = run.cell(method.train_length)
        long = run.cell(length)
        if not (short and long and short.diagnosis and long.diagnosis):
            continue
        if {"receptive_field", "resolution"} - (short.metrics.keys() & long.metrics.keys()):
            continue  # the run had no gradient, or no attention
        score = long.metrics[method.metric]
        outcome = 1 - score if method.bounded else score / short.metrics[method.metric]
        diagnostics = {
            "receptive field, training length": short.metrics["receptive_field"],
            f"receptive field at {length:,}": long.metrics["receptive_field"],
            f"90% point at {length:,}": long.diagnosis.fields["90"],
            "resolution, training length": short.metrics["resolution"],
            f"resolution at {length:,}": long.metrics["resolution"],
            f"resolution kept at {length:,}": long.metrics["resolution"] / short.metrics["resolution"],
        }
        if math.isfinite(outcome):
            yield _Point(place, outcome, diagnostics)


def _table(points: list[_Point], meaning: str) -> Table:
    by_run = [[point] for point in points]
    by_method = [list(group) for _, group in groupby(points, lambda point: point.method)]
    rows = [[name, _correlation(by_run, name), _correlation(by_method, name)] for name in points[0].diagnostics]
    note = (
        f"Spearman's rank correlation with the {meaning}. Seeds of one method are alike, so the second column, "
        "over each method's medians, counts more fairly. Resolution kept is its ratio to that at the training length."
    )
    header = ["diagnostic", f"{len(by_run)} runs", f"{len(by_method)} methods"]
    return Table("Do the diagnostics predict extrapolation?", note, header, rows)


def _correlation(groups: list[list[_Point]], name: str) -> str:
    """Write the rank correlation between the groups' medians of one diagnostic and of the outcome."""
    diagnostics = [median(point.diagnostics[name] for point in group) for group in groups]
    outcomes = [median(point.outcome for point in group) for group in groups]
    correlation = stats.rank_correlation(diagnostics, outcomes)
    return NOTHING if math.isnan(correlation) else f"{correlation:+.2f}"


def _scatter(methods: list[MethodResult], points: list[_Point], meaning: str) -> RenderedFigure:
    names = list(points[0].diagnostics)
    shown = sorted({point.method for point in points})
    figure, grid = style.panels([""] * len(names), size=(2.5, 2.1 + 0.03 * len(shown)), sharey=True)
    looks: dict[int, dict] = {place: style.look(place) | {"linestyle": "", "alpha": 0.8} for place in shown}
    for axes, name in zip(grid, names, strict=True):
        for point in points:
            axes.plot(point.diagnostics[name], point.outcome, **looks[point.method])
        values = [point.diagnostics[name] for point in points]
        if max(values) > 5 * min(values) > 0:
            axes.set_xscale("log")
            style.plain_log(axes.xaxis, 20 * max(values) / min(values))
        axes.set_xlabel(name)
    style.score_axis(grid[0], methods[0].bounded)
    figure.supylabel(meaning, fontsize=9)
    labels = [shorten(methods[place].name, style.LONGEST_LABEL) for place in shown]
    style.legend_above(figure, labels, list(looks.values()))
    return style.finish(figure, "prediction", "Each diagnostic against how much a run loses on long inputs.")
