"""A probe's figures."""

from collections.abc import Iterator

import numpy as np
from matplotlib.ticker import PercentFormatter

from lengthgen.probe.results import ProbeResult
from lengthgen.report import style
from lengthgen.report.style import RenderedFigure


def by_length(probe: ProbeResult) -> Iterator[RenderedFigure]:
    lengths = probe.lengths_of("loss")
    if len(lengths) < 2:
        return
    figure, axes = style.single(probe.methods)
    for index, name in enumerate(probe.methods):
        axes.plot(lengths, np.array([probe.loss(name, length) for length in lengths], float), **style.look(index))
    style.length_axis(axes, lengths)
    style.mark_training(axes, {probe.trained} & set(lengths), named=probe.trained in lengths)
    axes.set(xlabel="context (tokens)", ylabel="loss (nats a token)")
    yield style.finish(figure, "loss", "Loss on the same targets, as the context before them grows.")


def gains(probe: ProbeResult) -> Iterator[RenderedFigure]:
    lengths = [length for length in probe.lengths_of("loss") if length >= probe.trained]
    names = [name for name in probe.methods if name not in ("stock", "truncate")]
    if len(lengths) < 2 or not names:
        return
    figure, grid = style.panels(names, sharex=True)
    for axes, name in zip(grid, names, strict=True):
        value, low, high = np.array([probe.gain(name, length) or [np.nan] * 3 for length in lengths]).T
        axes.errorbar(lengths, value, [value - low, high - value], capsize=3, **style.look(probe.methods.index(name)))
        axes.axhline(0, color="0.45", linewidth=0.8, zorder=0)
    style.length_axis(grid[0], lengths, most_ticks=4)
    style.label(figure, "context (tokens)", "gain (nats a token)")
    yield style.finish(figure, "gain", "Gain over truncation, with 95% intervals. Above the line, far context helps.")


def by_position(probe: ProbeResult) -> Iterator[RenderedFigure]:
    curves = {name: bins for name in probe.methods if (bins := probe.positions(name)[1])}
    if not curves:
        return
    figure, axes = style.single(list(curves), [probe.methods.index(name) for name in curves])
    for name, bins in curves.items():
        middles = [(part["first"] * part["last"]) ** 0.5 for part in bins]
        axes.plot(middles, [part["loss"] for part in bins], markevery=2, **style.look(probe.methods.index(name)))
    axes.set(xscale="log", xlabel="tokens seen", ylabel="loss (nats a token)")
    style.plain_log(axes.xaxis, axes.get_xlim()[1])
    style.mark_training(axes, {probe.trained})
    yield style.finish(figure, "positions", "Loss by position within the longest input, in logarithmic bins.")


def gradient(probe: ProbeResult) -> Iterator[RenderedFigure]:
    curves = {
        name: found
        for name in probe.methods
        for length in probe.lengths_of("diagnosis")
        for found in probe.results("diagnosis", name, length)
    }
    if not curves:
        return
    figure, axes = style.single(list(curves), [probe.methods.index(name) for name in curves])
    for name, found in curves.items():
        look = style.look(probe.methods.index(name))
        axes.plot(np.add(found["steps"], 1), np.array(found["cumulative_gradient"], float), markevery=0.15, **look)
    axes.set(xscale="log", xlabel="most recent tokens", ylabel="share of the gradient", ylim=(0, 1.03))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    style.plain_log(axes.xaxis, axes.get_xlim()[1])
    style.mark_training(axes, {probe.trained})
    yield style.finish(figure, "receptive_field", "Cumulative normalized gradient at the longest diagnosed length.")
