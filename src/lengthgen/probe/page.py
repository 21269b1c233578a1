"""A probe's report and its CSV files, from what is stored."""

import math
from collections.abc import Iterator
from statistics import fmean
from typing import Any

from lengthgen.probe import figures, tables, verdict
from lengthgen.probe.quiz import OWN
from lengthgen.probe.recall import recalls, task_scores
from lengthgen.probe.results import ProbeResult
from lengthgen.report.kit.page import Section, write_report
from lengthgen.report.kit.sheets import RESULT_COLUMNS, write_csv
from lengthgen.store.probe_folder import ProbeFolder
from lengthgen.store.probe_records import LossValues
from lengthgen.store.run_records import DiagnosisRecord


def publish_probe(folder: ProbeFolder) -> ProbeResult:
    """Write the CSV files, the figures and the page."""
    probe = ProbeResult.read(folder)
    _write_sheets(probe, folder)
    write_report(
        folder.report,
        folder.figures,
        "probe.html",
        _sections(probe),
        tables=folder.tables,
        name=probe.record.model,
        record=probe.record,
        devices=probe.devices(),
        notes=[],
        verdict=list(verdict.sentences(probe)),
        usage=verdict.usage(probe),
    )
    return probe


def _sections(probe: ProbeResult) -> Iterator[Section]:
    """Yield the report's sections. Every table and figure is listed here."""
    losses = [*figures.by_length(probe), *figures.gains(probe), *figures.by_position(probe)]
    by_length = figures.recall_by_length(probe)
    yield Section("Recall", [*tables.effective_lengths(probe), *by_length, tables.recall_by_task(probe)])
    yield Section("Loss", [tables.losses(probe), tables.key_losses(probe), *losses], [tables.every_passage(probe)])
    yield Section("Retrieval", [tables.retrieval(probe, task) for task in tables.TASKS])
    yield Section("Methods", [tables.screening(probe), tables.costs(probe), tables.config_entries(probe)])
    yield Section("Diagnostics", [tables.diagnoses(probe), *figures.gradient(probe)])


def _metrics(probe: ProbeResult, name: str, length: int) -> Iterator[tuple[str, float, int | None]]:
    if (name, length) in probe.out_of_range:
        yield "out_of_range", 1, None
    if (loss := probe.loss(name, length)) is not None:
        results = probe.values(LossValues, "loss", name, length)
        size = max(sum(result.bytes for result in results), 1)
        yield "loss", loss, len(results)
        yield "perplexity", math.exp(loss) if loss < 700 else math.inf, len(results)
        yield "bits_per_byte", loss * len(results) * probe.record.targets / size / math.log(2), len(results)
        if length > probe.trained and (gain := probe.gain(name, length)) is not None:
            yield "gain_over_truncation", gain.value, len(results)
    if keys := probe.key_losses(name, length):
        yield "key_token_loss", fmean(keys), len(keys)
    replies = probe.replies("recall", name, length)
    replies += [a for a in probe.replies("short", name, length) if a.task != OWN]
    for task, score in task_scores(replies).items():
        yield task, score, sum(answer.task == task for answer in replies)
    for task in tables.TASKS:
        if answers := [answer for answer in probe.answers(name, length) if answer.task == task]:
            yield task, fmean(answer.right for answer in answers), len(answers)
            yield f"{task}_gain", fmean(answer.gain for answer in answers), len(answers)
    for found in probe.values(DiagnosisRecord, "diagnosis", name, length):
        yield "receptive_field", found.fields["99"], found.examples
        yield "resolution", found.mean_resolution, 1


def _write_sheets(probe: ProbeResult, folder: ProbeFolder) -> None:
    rows: list[tuple[Any, ...]] = [
        (name, None, None, None, length, None, *metric)
        for name in probe.methods
        for length in sorted({*probe.lengths, *filter(None, [probe.record.short])})
        for metric in _metrics(probe, name, length)
    ]
    for recall in recalls(probe)[:1] * bool(probe.lengths_of("short")):
        for name in probe.methods:
            found = zip(("", "_low", "_high"), recall.effective_length(name), strict=True)
            rows += [(name, *[None] * 5, f"effective_length{end}", n or 0, len(recall.base)) for end, n in found]
    replies = [
        (name, measure, place.length, next(iter(place.depths), None), *vars(answer).values())
        for name in probe.methods
        for measure in ("unaided", "short", "recall")
        for place, answer in probe.placed_replies(measure, name)
    ]
    columns = ("method", "measure", "length", "depth", "task", "question", "score", "output")
    write_csv(folder.path / "answers.csv", columns, replies)
    write_csv(folder.results, RESULT_COLUMNS, rows)
    positions: list[tuple[Any, ...]] = []
    answers: list[tuple[Any, ...]] = []
    for name in probe.methods:
        length, bins = probe.positions(name)
        positions += [(name, length, part.first, part.last, part.loss, part.tokens) for part in bins]
        for length in probe.lengths_of("retrieval"):
            answers += [(name, length, *a[:3], int(a.right), *a[4:]) for a in probe.answers(name, length)]
    write_csv(folder.path / "positions.csv", ("method", "length", "first", "last", "loss", "tokens"), positions)
    header = ("method", "length", "task", "trial", "depth", "right", "with_needle", "without_needle")
    write_csv(folder.path / "retrieval.csv", header, answers)
