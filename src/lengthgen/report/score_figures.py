"""A study's figures of scores and of training. A function yields no figure where the study has nothing to show."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator
from statistics import fmean

import numpy as np
from matplotlib.ticker import PercentFormatter

from lengthgen.metrics import METRICS, describe_metric
from lengthgen.report.kit import plots
from lengthgen.report.kit.plots import MOST_PANELS, Curve, RenderedFigure, Series
from lengthgen.report.results import MethodResult
from lengthgen.report.score_tables import grids_of, lengths_of

_MOST_LINES = 6
_MOST_SWEEP_TICKS = 6


def _series(method: MethodResult, place: int, metric: str) -> Series:
    """A method's scores by length, with every seed thin and their median thick."""
    seeds = []
    for run in method.runs:
        scores = [None if run.diverged else method.value(run, length, metric) for length in method.all_lengths]
        seeds.append(Curve(method.all_lengths, scores))
    medians = Curve(method.lengths, [method.median(length, metric) for length in method.lengths])
    return Series(method.name, place, [medians], seeds)


def by_length(methods: list[MethodResult], name: str) -> RenderedFigure:
    """Plot the named metric of all methods on one axis."""
    metric = describe_metric(name)
    series = [_series(method, place, name) for place, method in enumerate(methods)]
    trained = {method.trained_to for method in methods}
    figure = plots.by_length(series, trained, f"length ({methods[0].record.unit})", metric.label, metric.bounded)
    caption = f"{metric.title}, by length. Thin lines are seeds, and thick ones their median."
    return plots.finish(figure, name, caption)


def by_method(methods: list[MethodResult]) -> Iterator[RenderedFigure]:
    """Plot the headline metric with a panel for each method, where one axis would be crowded."""
    if len(methods) < 3:
        return
    methods = methods[:MOST_PANELS]
    metric = methods[0].metric
    figure, grid = plots.panels([method.name for method in methods], sharex=True, sharey=True)
    for place, (axes, method) in enumerate(zip(grid, methods, strict=True)):
        plots.draw(axes, _series(method, place, metric))
        plots.mark_training(axes, {method.trained_to}, named=False)
    plots.length_axis(grid[0], lengths_of(methods), most_ticks=4)
    plots.score_axis(grid[0], methods[0].bounded)
    plots.label(figure, f"length ({methods[0].record.unit})", METRICS[metric].label)
    caption = "The same, with a panel for each method. The dotted line is the training length."
    yield plots.finish(figure, f"{metric}_by_method", caption)


def by_position(methods: list[MethodResult]) -> Iterator[RenderedFigure]:
    """Plot the loss by position, at each method's longest length that has it."""
    series = []
    for place, method in enumerate(methods):
        for length in reversed(method.lengths):
            cells = [run.cell(length) for run in method.runs]
            seeds = [plots.position_curve(cell.positions) for cell in cells if cell and cell.positions]
            if seeds:
                medians = Curve(seeds[0].x, np.median(np.array([curve.y for curve in seeds]), 0).tolist())
                series.append(Series(method.name, place, [medians], seeds))
                break
    if series:
        figure = plots.by_position(series, {method.trained_to for method in methods})
        yield plots.finish(figure, "loss_by_position", "Loss by position in the longest test, in logarithmic bins.")


def by_place(methods: list[MethodResult]) -> Iterator[RenderedFigure]:
    """Plot the share of right tokens by their place in the answer, for each method that gets any wrong."""
    curves = {method.name: _place_curves(method) for method in methods}
    curves = {name: own for name, own in curves.items() if any(set(curve.y) != {1} for curve in own.values())}
    if not curves:
        return
    lengths = _spread(sorted({length for own in curves.values() for length in own}))
    figure, grid = plots.panels(list(curves)[:MOST_PANELS])
    looks = plots.thin_looks(len(lengths))
    for axes, own in zip(grid, curves.values(), strict=False):
        for length, look in zip(lengths, looks, strict=True):
            if length in own:
                shares = np.array(own[length].y, float)
                look["marker"] = "." if len(shares) == 1 else ""  # one point makes no line
                axes.plot(own[length].x, shares, **look)
        ends = [curve.x[-1] for curve in own.values()]
        if max(ends) > 6 * min(ends):
            axes.set_xscale("log")
            plots.plain_log(axes.xaxis, max(ends))
        else:
            axes.locator_params("x", integer=True)
        lowest = min(axes.dataLim.ymin, 0.95)
        axes.set_ylim(lowest - 0.04 * (1 - lowest), 1 + 0.04 * (1 - lowest))
        axes.yaxis.set_major_formatter(PercentFormatter(1))
    plots.legend_above(figure, [f"{length:,} {methods[0].record.unit}" for length in lengths], looks)
    plots.label(figure, "place in the answer (tokens, as written)", "right tokens")
    caption = "Right tokens by their place in the answer, over all seeds. Each is predicted from the right ones before."
    yield plots.finish(figure, "accuracy_by_place", caption)


def _place_curves(method: MethodResult) -> dict[int, Curve]:
    """A curve for each length from the training length up. A test that grew for one run may have other groups."""
    curves = {}
    for length in method.lengths:
        cells = [run.cell(length) for run in method.runs]
        shares = defaultdict(list)
        for counts in (cell.places for cell in cells if cell and cell.places):
            for group, (tokens, wrong) in enumerate(zip(counts.tokens, counts.wrong, strict=True)):
                shares[group * counts.width + (counts.width + 1) / 2].append(1 - wrong / tokens)
        if shares and length >= method.train_length:
            curves[length] = Curve(sorted(shares), [fmean(shares[place]) for place in sorted(shares)])
    return curves


def _spread(lengths: list[int]) -> list[int]:
    """As many of the lengths as one panel has room for, with the first and the last."""
    return sorted({lengths[round(place)] for place in np.linspace(0, len(lengths) - 1, _MOST_LINES)})


def by_swept_number(methods: list[MethodResult]) -> Iterator[RenderedFigure]:
    """Plot the score against each swept key whose values are numbers, with a panel for each setting of the others."""
    for key in dict.fromkeys(key for method in methods for key in method.record.swept):
        panels: dict[str, dict[float, MethodResult]] = {}
        for method in methods:
            swept = method.record.swept
            value = method.record.value_of(key)
            if key in swept and type(value) in (int, float):  # a flag would pass `isinstance`
                others = [f"{name.rpartition('.')[2]}={swept[name]}" for name in swept if name != key]
                title = " ".join([method.record.swept_from, *others])
                panels.setdefault(title, {})[value] = method
        shown = [(title, by_value) for title, by_value in panels.items() if len(by_value) > 1]
        if shown:
            yield _sweep(key, dict(shown[:MOST_PANELS]))


def _sweep(key: str, panels: dict[str, dict[float, MethodResult]]) -> RenderedFigure:
    """Plot one swept key. `panels` has, by title, the method for each value."""
    methods = [method for by_value in panels.values() for method in by_value.values()]
    lengths = _spread(lengths_of(methods))
    figure, grid = plots.panels(list(panels), size=(2.7, 2.3), sharey=True)
    for axes, by_value in zip(grid, panels.values(), strict=True):
        values = sorted(by_value)
        for place, length in enumerate(lengths):
            seeds = [Curve([value], [score]) for value in values for score in by_value[value].values(length)]
            medians = Curve(values, [by_value[value].median(length) for value in values])
            plots.draw(axes, Series("", place, [medians], seeds))
        if values[0] > 0 and values[-1] > 6 * values[0]:
            axes.set_xscale("log")
        axes.minorticks_off()
        ticks = values[:: math.ceil(len(values) / _MOST_SWEEP_TICKS)]
        axes.set_xticks(ticks, [f"{tick:g}" for tick in ticks])
    metric = METRICS[methods[0].metric]
    plots.score_axis(grid[0], metric.bounded)
    names = [f"{length:,} {methods[0].record.unit}" for length in lengths]
    plots.legend_above(figure, names, [plots.look(place) for place in range(len(lengths))])
    plots.label(figure, key, metric.label)
    caption = f"{metric.title}, against {key}. Dots are seeds, and lines their median at one test length."
    return plots.finish(figure, "sweep-" + re.sub(r"[^\w-]", "-", key), caption)


def length_grids(methods: list[MethodResult]) -> Iterator[RenderedFigure]:
    """Draw a heat map for each method that was tested on pairs of lengths."""
    maps = {}
    for method in methods:
        sizes = [(length, second) for length, second in method.record.sizes if second]
        if sizes and method.counted:
            lengths = sorted({length for length, _ in sizes})
            seconds = sorted({second for _, second in sizes})
            medians = [[method.median(length, second=second) for length in lengths] for second in seconds]
            maps[method.name] = (np.array(medians, float), lengths, seconds)
    if maps:
        figure = plots.heat_maps(maps, (2.7, 2.4), bounded=True, score="median exact match")
        first = next(method.record for method in methods if method.name in maps)
        plots.label(figure, first.unit, first.second_unit or "")
        yield plots.finish(figure, "length_grid", "Median exact match, in percent, on each pair of lengths.")


def seed_grids(methods: list[MethodResult]) -> Iterator[RenderedFigure]:
    """Draw a heat map for each method that was trained on a grid of seeds."""
    maps = {}
    for method in methods:
        grid = max(grids_of(method), key=lambda grid: grid.scores.var(), default=None)
        if grid:
            maps[f"{method.name} at {grid.length:,}"] = (grid.scores, grid.orders, grid.inits)
    if maps:
        figure = plots.heat_maps(maps, (2.3, 2.1), methods[0].bounded, score="exact match")
        plots.label(figure, "data seed", "init seed")
        caption = "The score of each init and data order, at the length where they differ most."
        yield plots.finish(figure, "seed_grid", caption)


def training(methods: list[MethodResult]) -> Iterator[RenderedFigure]:
    """Plot the training loss and any tracked scores. Methods that share their runs get one panel."""
    by_stem: dict[str, MethodResult] = {}
    for method in methods:
        if any(run.log for run in method.runs):
            by_stem.setdefault(method.record.stem, method)
    shown = list(by_stem.values())[:MOST_PANELS]
    if not shown:
        return
    figure, grid = plots.panels([method.name for method in shown], sharey=True)
    for axes, method in zip(grid, shown, strict=True):
        colour = plots.look(methods.index(method))["color"]
        for run in method.runs:
            losses = [max(entry.loss, 1e-9) for entry in run.log]  # a log scale has no 0
            axes.plot([entry.step for entry in run.log], losses, color=colour, alpha=0.6, linewidth=0.8)
    plots.score_axis(grid[0], bounded=False)
    plots.label(figure, "step", "training loss (nats per token)")
    yield plots.finish(figure, "training", "Training loss, with a line for each seed.")
    tracked = [method for method in shown if _tracked_lengths(method)]
    if tracked:
        yield _tracking(tracked)


def _tracked_lengths(method: MethodResult) -> set[int]:
    return {int(length) for run in method.runs for entry in run.log for length in entry.scores}


def _tracking(methods: list[MethodResult]) -> RenderedFigure:
    lengths = sorted({length for method in methods for length in _tracked_lengths(method)})
    figure, grid = plots.panels([method.name for method in methods], size=(2.5, 2.1), sharey=True)
    looks = plots.thin_looks(len(lengths))
    for axes, method in zip(grid, methods, strict=True):
        for run in method.runs:
            for length, look in zip(map(str, lengths), looks, strict=True):
                by_step = {entry.step: entry.scores[length] for entry in run.log if length in entry.scores}
                axes.plot(list(by_step), list(by_step.values()), alpha=0.75, **look)
    plots.score_axis(grid[0], methods[0].bounded)
    plots.legend_above(figure, [f"{length:,} {methods[0].record.unit}" for length in lengths], looks)
    plots.label(figure, "step", METRICS[methods[0].metric].label)
    caption = "Scores during training, with a line for each seed and length. Nothing is selected on them."
    return plots.finish(figure, "tracking", caption)
