"""Writes a probe's report: its page, with the figures, and its CSV files."""

import math
from collections.abc import Iterator
from itertools import product
from statistics import fmean

import numpy as np
from matplotlib.figure import Figure

from lengthgen.probe.quizzes.pass_keys import PASS_KEY_TASKS
from lengthgen.probe.quizzes.quiz import USER_TASK, mean_scores
from lengthgen.probe.report import next_steps, tables, verdict
from lengthgen.probe.report.choice import BUILT_IN_TASKS, KEPT, PASS_KEYS, SHORT, USER_QUESTIONS, Recall
from lengthgen.probe.report.results import ProbeResult
from lengthgen.report.kit import plots
from lengthgen.report.kit.page import Section, write_report
from lengthgen.report.kit.plots import Curve, RenderedFigure, Series
from lengthgen.report.kit.tables import RESULT_COLUMNS, Row, write_csv
from lengthgen.store.probe_folder import LossValues, ProbeFolder
from lengthgen.store.run_records import DiagnosisRecord

_ANSWER_COLUMNS = ("method", "measure", "length", "depth", "task", "question", "score", "output")
_POSITION_COLUMNS = ("method", "length", "first", "last", "loss", "tokens")
_PASS_KEY_COLUMNS = ("method", "length", "task", "trial", "depth", "right", "with_needle", "without_needle")
_PREFIXES = {USER_QUESTIONS: "questions", BUILT_IN_TASKS: "tasks", PASS_KEYS: "pass_keys"}


def publish_probe(folder: ProbeFolder) -> ProbeResult:
    """Write the CSV files, the figures and the page."""
    probe = ProbeResult(folder.manifest(), folder.manifest_file)
    _write_sheets(probe, folder)
    write_report(
        folder.report,
        folder.tables,
        "probe.html",
        _sections(probe),
        name=probe.record.model,
        record=probe.record,
        devices=probe.devices(),
        notes=[],
        verdict=list(verdict.sentences(probe)),
        to_paste=[next_steps.commands(probe), next_steps.python_code(probe)],
    )
    return probe


def _sections(probe: ProbeResult) -> Iterator[Section]:
    """Yield the report's sections. Every table and figure is listed here."""
    curves = recall_by_length(probe)
    yield Section("Recall", [*tables.effective_lengths(probe), *curves, tables.recall_by_task(probe)])
    losses = [*loss_by_length(probe), *gains(probe), *loss_by_position(probe)]
    yield Section("Loss", [tables.losses(probe), tables.key_losses(probe), *losses], [tables.every_passage(probe)])
    yield Section("Retrieval", [*tables.pass_keys(probe)])
    screenings = [tables.forecasts(probe), tables.screening(probe)]
    yield Section("Methods", [*screenings, tables.costs(probe), tables.config_entries(probe)])
    yield Section("Diagnostics", [tables.diagnoses(probe), *gradient(probe)])


def _series(probe: ProbeResult, curves: dict[str, Curve]) -> list[Series]:
    return [Series(name, probe.methods.index(name), [curve]) for name, curve in curves.items()]


def _by_length(probe: ProbeResult, curves: dict[str, Curve], y: str, bounded: bool) -> Figure:
    trained = {probe.trained for curve in curves.values() if probe.trained in curve.x}
    return plots.by_length(_series(probe, curves), trained, "context (tokens)", y, bounded)


def recall_by_length(probe: ProbeResult) -> Iterator[RenderedFigure]:
    for recall, file_name in zip(probe.recalls, ("recall", "recall_tasks"), strict=False):
        if len(recall.tested) > 1:
            scores = {name: [recall.score(name, length) for length in recall.tested.values()] for name in probe.methods}
            curves = {name: Curve(list(recall.tested), own) for name, own in scores.items()}
            figure = _by_length(probe, curves, "recall", bounded=True)
            figure.axes[0].axhline(KEPT * recall.score("stock", SHORT), color="0.45", linewidth=0.6, zorder=0)
            caption = f"Recall on {recall.about}. The effective length ends where a line falls below the grey one."
            yield plots.finish(figure, file_name, caption)


def loss_by_length(probe: ProbeResult) -> Iterator[RenderedFigure]:
    if len(probe.lengths_of("loss")) > 1:
        curves = {}
        for name in probe.methods:
            lengths = probe.tested_for_loss(name)
            curves[name] = Curve(lengths, [probe.loss(name, length) for length in lengths])
        figure = _by_length(probe, curves, "loss (nats per token)", bounded=False)
        caption = "Loss on the same targets, as the context before them grows."
        for name in probe.methods:
            collapsed = [f"{length:,}" for length in probe.tested_for_loss(name) if probe.is_cut_short(name, length)]
            if collapsed:
                caption += f" At {' and '.join(collapsed)} tokens, {name} has only the passages on which it collapsed."
        yield plots.finish(figure, "loss", caption)


def gains(probe: ProbeResult) -> Iterator[RenderedFigure]:
    names = probe.extensions
    if not names:
        return
    lengths = [length for length in probe.tested_for_loss(names[0]) if length >= probe.trained]
    if len(lengths) < 2:
        return
    figure, grid = plots.panels(names, sharex=True)
    for axes, name in zip(grid, names, strict=True):
        value, low, high = np.array([probe.gain(name, length) or [np.nan] * 3 for length in lengths]).T
        axes.errorbar(lengths, value, [value - low, high - value], capsize=3, **plots.look(probe.methods.index(name)))
        axes.axhline(0, color="0.45", linewidth=0.8, zorder=0)
    plots.length_axis(grid[0], lengths, most_ticks=4)
    plots.label(figure, "context (tokens)", "gain (nats per token)")
    yield plots.finish(figure, "gain", "Gain over truncation, with 95% intervals. Above the line, far context helps.")


def loss_by_position(probe: ProbeResult) -> Iterator[RenderedFigure]:
    positions = {name: probe.positions(name) for name in probe.methods}
    series = _series(probe, {name: plots.position_curve(bins) for name, (_, bins) in positions.items() if bins})
    if series:
        caption = "Loss by position within the longest input, in logarithmic bins."
        yield plots.finish(plots.by_position(series, {probe.trained}), "positions", caption)


def gradient(probe: ProbeResult) -> Iterator[RenderedFigure]:
    # Each method's diagnosis at the longest length comes last, and so is the one that is kept.
    curves = {name: plots.gradient_curve(found) for name in probe.methods for _, found in probe.diagnoses(name)}
    if curves:
        yield plots.cumulative_gradient(_series(probe, curves), {probe.trained})


def _write_sheets(probe: ProbeResult, folder: ProbeFolder) -> None:
    answers = []
    positions = []
    pass_keys = []
    for name in probe.methods:
        for measure in ("unaided", "short", "recall", "plain"):
            for place, one in probe.placed_answers(measure, name):
                depth = place.depths[0] if place.depths else None
                answers.append((name, measure, place.length, depth, one.task, one.label, one.score, one.output))
        length, bins = probe.positions(name)
        positions += [(name, length, part.first, part.last, part.loss, part.tokens) for part in bins]
        for length in probe.lengths_of("retrieval"):
            pass_keys += [(name, length, *key) for key in probe.pass_keys(name, length)]
    write_csv(folder.results, RESULT_COLUMNS, _result_rows(probe))
    write_csv(folder.path / "answers.csv", _ANSWER_COLUMNS, answers)
    write_csv(folder.path / "positions.csv", _POSITION_COLUMNS, positions)
    write_csv(folder.path / "retrieval.csv", _PASS_KEY_COLUMNS, pass_keys)


def _result_rows(probe: ProbeResult) -> Iterator[Row]:
    """Yield rows with the columns of a study's results. A probe has no seeds, no run and no second length."""
    for name, length in product(probe.methods, sorted({*probe.lengths, probe.record.short or probe.longest})):
        for metric, value, examples in _metrics(probe, name, length):
            yield name, None, None, None, length, None, metric, value, examples
    for metric, recall in _effective_length_metrics(probe).items():
        for name in probe.methods:
            for end, found in zip(("", "_low", "_high"), recall.effective_length(name), strict=True):
                yield name, None, None, None, None, None, f"{metric}{end}", found or 0, len(recall.base)
    for name, estimates in probe.forecasts().items():
        for each in estimates.values():
            for end, value in (("", each.value), ("_low", each.low), ("_high", each.high)):
                yield name, None, None, None, each.length, None, f"forecast_{each.metric}{end}", value, None


def _effective_length_metrics(probe: ProbeResult) -> dict[str, Recall]:
    """Name each effective length. The bare name is that of the user's questions if any were given."""
    if probe.recall is None or not probe.lengths_of("short"):
        return {}
    bare = {"effective_length": probe.recall}
    if probe.record.edition == 1:
        return bare
    own = {f"{_PREFIXES[recall.about]}_effective_length": recall for recall in probe.recalls}
    return own if probe.user_questions_tell_nothing else bare | own


def _metrics(probe: ProbeResult, name: str, length: int) -> Iterator[tuple[str, float, int | None]]:
    """Yield each metric of a method at one length, with its value and its number of examples."""
    if (name, length) in probe.out_of_range:
        yield "out_of_range", 1, None
    loss = probe.loss(name, length)
    if loss is not None:
        passages = probe.values(LossValues, "loss", name, length)
        size = max(sum(passage.bytes for passage in passages), 1)
        yield "loss", loss, len(passages)
        yield "perplexity", math.exp(loss) if loss < 700 else math.inf, len(passages)  # exp overflows near 710
        yield "bits_per_byte", loss * len(passages) * probe.record.targets / size / math.log(2), len(passages)
        gain = probe.gain(name, length)
        if length > probe.trained and gain is not None:
            yield "gain_over_truncation", gain.value, len(passages)
    key_losses = probe.key_losses(name, length)
    if key_losses:
        yield "key_token_loss", fmean(key_losses), len(key_losses)
    answers = probe.answers("recall", name, length)
    # A user's document alone has a length of its own, which may equal a tested one only by chance.
    answers += [answer for answer in probe.answers("short", name, length) if answer.task != USER_TASK]
    for task, score in mean_scores(answers, by="task").items():
        yield task, score, sum(answer.task == task for answer in answers)
    completions = probe.answers("plain", name, length)
    if completions:
        yield "keys_as_plain_text", fmean(answer.score for answer in completions), len(completions)
    for task in PASS_KEY_TASKS:
        keys = [key for key in probe.pass_keys(name, length) if key.task == task]
        if keys:
            yield task, fmean(key.right for key in keys), len(keys)
            yield f"{task}_gain", fmean(key.gain for key in keys), len(keys)
    for found in probe.values(DiagnosisRecord, "diagnosis", name, length):
        yield "receptive_field", found.fields["99"], found.examples
        yield "resolution", found.mean_resolution, 1
