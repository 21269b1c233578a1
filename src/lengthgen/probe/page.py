"""A probe's report and its CSV files, from what is stored."""

import math
from collections.abc import Iterator
from statistics import fmean
from typing import Any

from lengthgen.probe import figures, tables, verdict
from lengthgen.probe.results import ProbeResult
from lengthgen.report import style
from lengthgen.report.page import Section, render, save_picture
from lengthgen.report.sheets import COLUMNS, write_csv
from lengthgen.store.files import write_bytes
from lengthgen.store.folders import ProbeFolder


def publish(folder: ProbeFolder) -> ProbeResult:
    probe = ProbeResult(folder)
    _write_sheets(probe, folder)
    with style.drawing():
        losses = [*figures.by_length(probe), *figures.gains(probe), *figures.by_position(probe)]
        sections = [
            Section("Loss", [tables.losses(probe), *losses], (tables.every_passage(probe),)),
            Section("Retrieval", [tables.retrieval(probe, task) for task in tables.TASKS]),
            Section("Methods", [tables.screening(probe), tables.costs(probe), tables.config_entries(probe)]),
            Section("Diagnostics", [tables.diagnoses(probe), *figures.gradient(probe)]),
        ]
    for section in sections:
        section.parts = [part for part in section.parts if isinstance(part, style.RenderedFigure) or part.rows]
        for part in section.parts:
            if isinstance(part, style.RenderedFigure):
                save_picture(part, folder.figures)
    html = render(
        "probe.html",
        name=probe.record["model"],
        record=probe.record,
        sections=[section for section in sections if section.parts],
        notes=[],
        verdict=list(verdict.sentences(probe)),
        usage=verdict.usage(probe),
    )
    write_bytes(folder.report, html.encode())
    return probe


def _metrics(probe: ProbeResult, name: str, length: int) -> Iterator[tuple[str, float, int | None]]:
    if (name, length) in probe.out_of_range:
        yield "out_of_range", 1, None
    if (loss := probe.loss(name, length)) is not None:
        results = probe.results("loss", name, length)
        size = max(sum(result["bytes"] for result in results), 1)
        yield "loss", loss, len(results)
        yield "perplexity", math.exp(loss) if loss < 700 else math.inf, len(results)
        yield "bits_per_byte", loss * len(results) * probe.record["targets"] / size / math.log(2), len(results)
        if length > probe.trained and (gain := probe.gain(name, length)) is not None:
            yield "gain_over_truncation", gain.value, len(results)
    for task in tables.TASKS:
        if answers := [answer for answer in probe.answers(name, length) if answer.task == task]:
            yield task, fmean(answer.right for answer in answers), len(answers)
            yield f"{task}_gain", fmean(answer.gain for answer in answers), len(answers)
    for found in probe.results("diagnosis", name, length):
        yield "receptive_field", found["fields"]["99"], found["examples"]
        yield "resolution", tables.resolution(found), 1


def _write_sheets(probe: ProbeResult, folder: ProbeFolder) -> None:
    rows = [
        (name, None, None, None, length, None, *metric)
        for name in probe.methods
        for length in probe.lengths
        for metric in _metrics(probe, name, length)
    ]
    write_csv(folder.results, COLUMNS, rows)
    positions: list[tuple[Any, ...]] = []
    answers: list[tuple[Any, ...]] = []
    for name in probe.methods:
        length, bins = probe.positions(name)
        positions += [(name, length, part["first"], part["last"], part["loss"], part["tokens"]) for part in bins]
        for length in probe.lengths_of("retrieval"):
            answers += [(name, length, *a[:3], int(a.right), *a[4:]) for a in probe.answers(name, length)]
    write_csv(folder.path / "positions.csv", ("method", "length", "first", "last", "loss", "tokens"), positions)
    header = ("method", "length", "task", "trial", "depth", "right", "with_needle", "without_needle")
    write_csv(folder.path / "retrieval.csv", header, answers)
