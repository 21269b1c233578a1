"""A probe's figures."""

from collections.abc import Iterator

import numpy as np

from lengthgen.probe.report.choice import Findings
from lengthgen.probe.report.recall import KEPT, SHORT
from lengthgen.probe.report.results import ProbeResult
from lengthgen.report.kit import plots, style
from lengthgen.report.kit.plots import Curve, Series
from lengthgen.report.kit.style import RenderedFigure


def recall_by_length(findings: Findings) -> Iterator[RenderedFigure]:
    probe = findings.probe
    for recall, file_name in zip(findings.recalls, ("recall", "recall_tasks"), strict=False):
        tested = recall.tested()
        if len(tested) < 2:
            continue
        series = [
            Series(name, look, [Curve(list(tested), [recall.score(name, length) for length in tested.values()])])
            for look, name in enumerate(probe.methods)
        ]
        figure = plots.by_length(series, {probe.trained} & set(tested), "context (tokens)", "recall", bounded=True)
        figure.axes[0].axhline(KEPT * recall.score("stock", SHORT), color="0.45", linewidth=0.6, zorder=0)
        caption = f"Recall on {recall.about}. The effective length ends where a line falls below the grey one."
        yield style.finish(figure, file_name, caption)


def loss_by_length(probe: ProbeResult) -> Iterator[RenderedFigure]:
    lengths = probe.lengths_of("loss")
    if len(lengths) < 2:
        return
    series = [
        Series(name, look, [Curve(lengths, [probe.loss(name, length) for length in lengths])])
        for look, name in enumerate(probe.methods)
    ]
    trained = {probe.trained} & set(lengths)
    figure = plots.by_length(series, trained, "context (tokens)", "loss (nats per token)", bounded=False)
    yield style.finish(figure, "loss", "Loss on the same targets, as the context before them grows.")


def gains(probe: ProbeResult) -> Iterator[RenderedFigure]:
    lengths = [length for length in probe.lengths_of("loss") if length >= probe.trained]
    names = probe.extensions
    if len(lengths) < 2 or not names:
        return
    figure, grid = style.panels(names, sharex=True)
    for axes, name in zip(grid, names, strict=True):
        value, low, high = np.array([probe.gain(name, length) or [np.nan] * 3 for length in lengths]).T
        axes.errorbar(lengths, value, [value - low, high - value], capsize=3, **style.look(probe.methods.index(name)))
        axes.axhline(0, color="0.45", linewidth=0.8, zorder=0)
    style.length_axis(grid[0], lengths, most_ticks=4)
    style.label(figure, "context (tokens)", "gain (nats per token)")
    yield style.finish(figure, "gain", "Gain over truncation, with 95% intervals. Above the line, far context helps.")


def loss_by_position(probe: ProbeResult) -> Iterator[RenderedFigure]:
    series = []
    for look, name in enumerate(probe.methods):
        _, bins = probe.positions(name)
        if bins:
            series.append(Series(name, look, [plots.position_curve(bins)]))
    if series:
        caption = "Loss by position within the longest input, in logarithmic bins."
        yield style.finish(plots.by_position(series, {probe.trained}), "positions", caption)


def gradient(probe: ProbeResult) -> Iterator[RenderedFigure]:
    series = []
    for look, name in enumerate(probe.methods):
        diagnoses = probe.diagnoses(name)
        if diagnoses:
            _, at_longest = diagnoses[-1]
            series.append(Series(name, look, [plots.gradient_curve(at_longest)]))
    if series:
        yield plots.cumulative_gradient(series, {probe.trained})
