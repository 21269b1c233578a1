"""Figures of receptive fields, attention scores and attention maps."""

from collections.abc import Iterator, Mapping

import numpy as np

from lengthgen.report.diagnosis_tables import diagnoses_of, longest_diagnoses
from lengthgen.report.kit import plots, style
from lengthgen.report.kit.plots import Series
from lengthgen.report.kit.style import MOST_PANELS, RenderedFigure
from lengthgen.report.results import MethodResult
from lengthgen.store.files import slug
from lengthgen.store.run_records import AttentionMaps, RunDiagnosis

_MOST_MAPS = 8
Diagnosed = dict[MethodResult, list[RunDiagnosis]]
"""For each method, its seeds' diagnoses at the longest length that has any."""


def diagnosis_figures(methods: list[MethodResult]) -> Iterator[RenderedFigure]:
    longest = {method: [found for _, found in longest_diagnoses(method)] for method in methods}
    diagnosed = [method for method in methods if longest[method]][:MOST_PANELS]
    if diagnosed:
        yield _gradient(longest)
    shown = {method: longest[method] for method in diagnosed if longest[method][0].resolution}  # those with attention
    if not shown:
        return
    yield _by_layer(shown, "mean_score", "distance + 1", "mean score", "Mean score before the softmax against distance")
    yield _by_layer(shown, "entropy", "position", "entropy (nats)", "Entropy of the attention weights against position")
    for method in list(shown)[:_MOST_MAPS]:
        for run, _, diagnosis in diagnoses_of(method):
            if diagnosis.maps:
                yield _attention_maps(method.name, run.label, diagnosis.maps)
                break


def _gradient(methods: Diagnosed) -> RenderedFigure:
    series = []
    for look, (method, seeds) in enumerate(methods.items()):
        if seeds:
            series.append(Series(method.name, look, [plots.gradient_curve(diagnosis) for diagnosis in seeds]))
    return plots.cumulative_gradient(series, {method.record.train_tokens for method in methods}, ", for each seed")


def _by_layer(methods: Diagnosed, field: str, x: str, y: str, caption: str) -> RenderedFigure:
    """Plot a field of the diagnoses that has a curve for each layer, with a panel for each method."""
    figure, grid = style.panels([method.name for method in methods], sharex=True)
    layers = max(max(diagnosis.layer_numbers, default=0) for seeds in methods.values() for diagnosis in seeds)
    looks = style.thin_looks(layers)
    for axes, (method, seeds) in zip(grid, methods.items(), strict=True):
        for diagnosis in seeds:
            for layer, values in zip(diagnosis.layer_numbers, getattr(diagnosis, field), strict=True):
                axes.plot(np.add(diagnosis.steps, 1), np.array(values, float), alpha=0.8, **looks[layer - 1])
        style.mark_training(axes, {method.record.train_tokens}, named=False)
    grid[0].set_xscale("log")
    style.plain_log(grid[0].xaxis)
    style.legend_above(figure, [f"layer {layer + 1}" for layer in range(layers)], looks)
    style.label(figure, x, y)
    caption += ", averaged over heads, for each seed. The dotted line is the training length."
    return style.finish(figure, field, caption)


def _attention_maps(name: str, seeds: str, maps: AttentionMaps) -> RenderedFigure:
    # Hints past the Latin letters have no glyph in the figure's font.
    tokens = [token if token.isascii() else "•" for token in maps.tokens]
    labels = [f"{token} {','.join(map(str, ids)):>3}" for token, ids in zip(tokens, maps.ids, strict=True)]
    side = 0.9 + 0.085 * len(labels)
    titles = [f"layer {head.layer}, head {head.head}" for head in maps.heads]
    figure, grid = style.panels(titles, size=(side, side), across=2)
    for axes, head in zip(grid, maps.heads, strict=True):
        image = axes.imshow(head.weights, cmap="Greys", vmin=0, vmax=1, interpolation="none")
        axes.set_xticks(range(len(labels)), labels, rotation=90, size=5.5, family="monospace")
        axes.set_yticks(range(len(labels)), labels, size=5.5, family="monospace")
        axes.tick_params(length=0)
    figure.colorbar(image, ax=grid, shrink=0.5, label="attention weight")
    style.label(figure, "key: token and ID", "query: token and ID")
    return style.finish(figure, f"attention_{slug(name)}", f"Attention of {name}, {seeds}, on one example.")


def score_curves(curves: Mapping[str, np.ndarray]) -> RenderedFigure:
    """Plot each encoding's (heads, distances) scores before training."""
    figure, grid = style.panels(list(curves), sharex=True)
    for index, (axes, scores) in enumerate(zip(grid, curves.values(), strict=True)):
        steps = np.unique(np.geomspace(1, scores.shape[1], 1500).astype(int))
        heads = np.unique(scores, axis=0)  # many encodings give all heads one curve
        axes.plot(steps, heads[:, steps - 1].T, color=style.look(index)["color"], linewidth=0.8)
    grid[0].set_xscale("log")
    style.plain_log(grid[0].xaxis)
    style.label(figure, "distance + 1", "score, less that at distance 0")
    caption = "The score of a matching query and key against distance, for each head."
    return style.finish(figure, "score_curves", caption)
