"""The figures that the reports of studies and probes both have."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import PercentFormatter

from lengthgen.errors import shorten
from lengthgen.report.kit import style
from lengthgen.report.kit.style import RenderedFigure
from lengthgen.store.run_records import DiagnosisRecord, PositionBin


class Curve(NamedTuple):
    """The points of one line. A point whose value is None or not finite is left out."""

    x: Sequence[float]
    y: Sequence[float | None]


class Series(NamedTuple):
    """One method in a figure."""

    name: str
    look: int
    """The method's place in the report, which gives it the same colour and marker in every figure."""
    thick: Sequence[Curve]
    thin: Sequence[Curve] = ()
    """The single runs behind a median."""


def draw(axes: Axes, series: Series, markevery: float | None = None) -> None:
    """Draw one method's lines. `markevery` thins the markers of a dense curve."""
    look = style.look(series.look)
    dot = "" if markevery else "."
    faint = {"color": look["color"], "alpha": 0.4, "linewidth": 0.7, "marker": dot, "markersize": 3}
    width = 1.8 if len(series.thick) == 1 else 1.0
    strong = look | {"linewidth": width, "markeredgecolor": "white", "markeredgewidth": 0.4, "zorder": 3}
    for curves, options in ((series.thin, faint), (series.thick, strong)):
        for curve in curves:
            values = np.array(curve.y, float)
            values[~np.isfinite(values)] = np.nan
            axes.plot(curve.x, values, markevery=markevery, **options)


def by_length(methods: Sequence[Series], trained: set[int], x: str, y: str, bounded: bool) -> Figure:
    """Plot a score against the test length, with a mark at each `trained` length."""
    figure, axes = _with_legend(methods)
    for series in methods:
        draw(axes, series)
    curves = [curve for series in methods for curve in (*series.thick, *series.thin)]
    style.length_axis(axes, sorted({int(length) for curve in curves for length in curve.x}))
    style.score_axis(axes, bounded)
    style.mark_training(axes, trained)
    axes.set(xlabel=x, ylabel=y)
    return figure


def position_curve(bins: Sequence[PositionBin]) -> Curve:
    """The loss of each bin, at the bin's middle on a log scale."""
    return Curve([(part.first * part.last) ** 0.5 for part in bins], [part.loss for part in bins])


def by_position(methods: Sequence[Series], trained: set[int]) -> Figure:
    """Plot curves from `position_curve`."""
    figure, axes = _over_tokens(methods, trained, markevery=2)
    axes.set(xlabel="tokens seen", ylabel="loss (nats per token)")
    return figure


def gradient_curve(diagnosis: DiagnosisRecord) -> Curve:
    """The share of the gradient on the most recent tokens."""
    return Curve([step + 1 for step in diagnosis.steps], diagnosis.cumulative_gradient)


def cumulative_gradient(methods: Sequence[Series], trained: set[int], each: str = "") -> RenderedFigure:
    """Plot curves from `gradient_curve`. `each` adds to the caption what a method's several lines are."""
    figure, axes = _over_tokens(methods, trained, markevery=0.15)
    axes.axhline(0.99, color="0.45", linewidth=0.6, zorder=0)
    axes.set(xlabel="most recent tokens", ylabel="share of the gradient", ylim=(0, 1.03))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    caption = f"Cumulative normalized gradient at the longest diagnosed length{each}."
    return style.finish(figure, "receptive_field", f"{caption} It crosses the grey line at the receptive field.")


def _with_legend(methods: Sequence[Series]) -> tuple[Figure, Axes]:
    """Make a figure of one plot, with a legend of the methods at its right."""
    labels = [shorten(series.name, style.LONGEST_LABEL) for series in methods]
    handles = [Line2D([], [], **style.look(series.look)) for series in methods]
    figure = Figure(figsize=(5.2 + 0.07 * max(map(len, labels)), max(3.3, 0.2 * len(labels))))
    figure.legend(handles, labels, loc="outside right upper", handlelength=3)
    axes = figure.subplots()
    axes.grid(color="0.92", linewidth=0.6)
    return figure, axes


def _over_tokens(methods: Sequence[Series], trained: set[int], markevery: float) -> tuple[Figure, Axes]:
    """Draw dense curves over a number of tokens, on a log scale."""
    figure, axes = _with_legend(methods)
    for series in methods:
        draw(axes, series, markevery)
    axes.set_xscale("log")
    style.plain_log(axes.xaxis, axes.get_xlim()[1])
    style.mark_training(axes, trained)
    return figure, axes
