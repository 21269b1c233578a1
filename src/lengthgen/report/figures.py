"""Figures of scores and of training."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import PercentFormatter

from lengthgen.report import style
from lengthgen.report.results import MethodResult
from lengthgen.report.seed_tables import seed_grid
from lengthgen.report.style import RenderedFigure
from lengthgen.report.tables import METRIC_NAMES, lengths_of

MOST_PANELS = 36
"""Figures with a panel for each method show the first so many."""


def _finite(values: list[float | None]) -> np.ndarray:
    found = np.array(values, float)
    return np.where(np.isfinite(found), found, np.nan)


def _draw_scores(axes: Axes, method: MethodResult, index: int, metric: str) -> list[float]:
    """Every seed thin, the median thick. Returns the values drawn."""
    look, lengths, drawn = style.look(index), method.all_lengths, []
    for run in method.runs:
        values = _finite([None if run.diverged else method.value(run, length, metric) for length in lengths])
        axes.plot(lengths, values, color=look["color"], alpha=0.4, linewidth=0.7, marker=".", markersize=3)
        drawn += values.tolist()
    middle = _finite([method.median(length, metric) for length in method.lengths])
    axes.plot(method.lengths, middle, linewidth=1.8, markeredgecolor="white", markeredgewidth=0.4, zorder=3, **look)
    return drawn


def by_length(methods: list[MethodResult], metric: str) -> RenderedFigure:
    figure, axes = style.single([method.name for method in methods])
    drawn = [value for index, method in enumerate(methods) for value in _draw_scores(axes, method, index, metric)]
    style.length_axis(axes, lengths_of(methods))
    style.score_axis(axes, drawn, methods[0].bounded)
    style.mark_training(axes, {method.train_length for method in methods})
    axes.set(xlabel=f"length ({methods[0].entry['unit']})", ylabel=METRIC_NAMES[metric])
    caption = f"{METRIC_NAMES[metric].capitalize()}, by length. Thin lines are seeds, and thick ones their median."
    return style.finish(figure, metric, caption)


def by_method(methods: list[MethodResult]) -> Iterator[RenderedFigure]:
    if len(methods) < 3:
        return
    methods, metric, drawn = methods[:MOST_PANELS], methods[0].metric, []
    figure, grid = style.panels([method.name for method in methods], sharex=True, sharey=True)
    for index, (axes, method) in enumerate(zip(grid, methods, strict=True)):
        drawn += _draw_scores(axes, method, index, metric)
        style.mark_training(axes, {method.train_length}, named=False)
    style.length_axis(grid[0], lengths_of(methods), most_ticks=4)
    style.score_axis(grid[0], drawn, methods[0].bounded)
    style.label(figure, f"length ({methods[0].entry['unit']})", METRIC_NAMES[metric])
    yield style.finish(
        figure,
        f"{metric}_by_method",
        "The same, with a panel for each method. The dotted line is the training length.",
    )


def by_position(methods: list[MethodResult]) -> Iterator[RenderedFigure]:
    curves: list[tuple[int, list[float], list[list[float]]]] = []
    for index, method in enumerate(methods):
        for length in reversed(method.lengths):
            bins = [cell.positions for run in method.runs if (cell := run.cell(length)) and cell.positions]
            if bins:
                middles = [(part.first * part.last) ** 0.5 for part in bins[0]]
                curves.append((index, middles, [[part.loss for part in run] for run in bins]))
                break
    if not curves:
        return
    figure, axes = style.single([method.name for method in methods])
    for index, middles, losses in curves:
        axes.plot(middles, np.transpose(losses), color=style.look(index)["color"], alpha=0.4, linewidth=0.7)
        axes.plot(middles, np.median(losses, 0), linewidth=1.6, markevery=2, **style.look(index))
    axes.set(xscale="log", xlabel="tokens seen", ylabel="loss (nats a token)")
    style.plain_log(axes.xaxis, max(middles[-1] for _, middles, _ in curves))
    style.mark_training(axes, {method.train_length for method in methods})
    yield style.finish(figure, "loss_by_position", "Loss by position in the longest test, in logarithmic bins.")


def training(methods: list[MethodResult]) -> Iterator[RenderedFigure]:
    trainings: dict[str, tuple[int, MethodResult]] = {}
    for index, method in enumerate(methods):
        if any(run.log for run in method.runs):
            trainings.setdefault(method.entry.get("stem", ""), (index, method))
    shown = list(trainings.values())[:MOST_PANELS]
    if not shown:
        return
    figure, grid = style.panels([method.name for _, method in shown], sharey=True)
    drawn = []
    for axes, (index, method) in zip(grid, shown, strict=True):
        for run in method.runs:
            losses = [max(entry["loss"], 1e-9) for entry in run.log]
            axes.plot(
                [entry["step"] for entry in run.log],
                losses,
                color=style.look(index)["color"],
                alpha=0.6,
                linewidth=0.8,
            )
            drawn += losses
    style.score_axis(grid[0], drawn, bounded=False)
    style.label(figure, "step", "training loss (nats a token)")
    yield style.finish(figure, "training", "Training loss, with a line for each seed.")
    yield from _tracked([method for _, method in shown])


def _tracked(methods: list[MethodResult]) -> Iterator[RenderedFigure]:
    methods = [method for method in methods if any("scores" in entry for run in method.runs for entry in run.log)]
    if not methods:
        return
    lengths = sorted(
        {int(n) for method in methods for run in method.runs for entry in run.log for n in entry.get("scores", {})}
    )
    figure, grid = style.panels([method.name for method in methods], size=(2.5, 2.1), sharey=True)
    looks: list[dict[str, Any]] = [
        style.look(index) | {"marker": "", "linewidth": 0.9} for index in range(len(lengths))
    ]
    drawn: list[float] = []
    for axes, method in zip(grid, methods, strict=True):
        for run in method.runs:
            for length, look in zip(map(str, lengths), looks, strict=True):
                points = {
                    entry["step"]: entry["scores"][length] for entry in run.log if length in entry.get("scores", {})
                }
                axes.plot(list(points), list(points.values()), alpha=0.75, **look)
                drawn += points.values()
    style.score_axis(grid[0], drawn, methods[0].bounded)
    names = [f"{length:,} {methods[0].entry['unit']}" for length in lengths]
    style.legend_above(figure, names, looks)
    style.label(figure, "step", METRIC_NAMES[methods[0].metric])
    yield style.finish(
        figure,
        "tracking",
        "Scores during training, with a line for each seed and length. No checkpoint is selected on them.",
    )


def length_grids(methods: list[MethodResult]) -> Iterator[RenderedFigure]:
    sizes = {method.name: [size for size in method.entry["sizes"] if size[1]] for method in methods}
    methods = [method for method in methods if sizes[method.name] and method.counted][:MOST_PANELS]
    if not methods:
        return
    figure, grid = style.panels([method.name for method in methods], size=(2.7, 2.4))
    for axes, method in zip(grid, methods, strict=True):
        lengths, seconds = (sorted({size[side] for size in sizes[method.name]}) for side in (0, 1))
        values = np.array([[method.median(length, second=second) for length in lengths] for second in seconds], float)
        mesh = style.heat_map(axes, values, lengths, seconds, bounded=True)
    figure.colorbar(mesh, ax=grid, format=PercentFormatter(1), label="median exact match")
    style.label(figure, methods[0].entry["unit"], methods[0].entry["second_unit"])
    yield style.finish(figure, "length_grid", "Median exact match, in percent, on each pair of lengths.")


def seed_grids(methods: list[MethodResult]) -> Iterator[RenderedFigure]:
    shown = []
    for method in methods:
        grids = {length: found for length in method.lengths if (found := seed_grid(method, length))}
        if grids:
            length = max(grids, key=lambda length: grids[length][2].var())
            shown.append((f"{method.name} at {length:,}", grids[length]))
    if not (shown := shown[:MOST_PANELS]):
        return
    figure, grid = style.panels([title for title, _ in shown], size=(2.3, 2.1))
    for axes, (_, (inits, orders, values)) in zip(grid, shown, strict=True):
        mesh = style.heat_map(axes, values, orders, inits, methods[0].bounded)
    if methods[0].bounded:
        figure.colorbar(mesh, ax=grid, format=PercentFormatter(1), label="exact match")
    style.label(figure, "data seed", "init seed")
    yield style.finish(
        figure, "seed_grid", "The score of each init and data order, at the length where they differ most."
    )
