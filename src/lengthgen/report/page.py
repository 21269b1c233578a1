"""The report: one HTML file that opens offline, with its figures beside it for a paper."""

import base64
import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from lengthgen.report import diagnosis_tables, figures, seed_tables, style, tables
from lengthgen.report.diagnosis_figures import diagnosis_figures
from lengthgen.report.prediction import prediction
from lengthgen.report.results import MethodResult, StudyResult
from lengthgen.report.style import RenderedFigure
from lengthgen.report.tables import METRIC_NAMES, Table
from lengthgen.store.files import write_bytes
from lengthgen.version import __version__

_MISTAKES = 6


@dataclass
class Section:
    title: str
    parts: list[Table | RenderedFigure]
    folded: tuple[Table, ...] = ()
    """Long tables, shown on a click."""


def _sections(methods: list[MethodResult]) -> Iterator[Section]:
    headline = methods[0].metric
    yield Section(
        "Result",
        [
            tables.verdicts(methods),
            figures.by_length(methods, headline),
            tables.scores(methods, headline),
            diagnosis_tables.certificates(methods),
        ],
    )
    seeds: list[Table | RenderedFigure] = [
        *figures.by_method(methods),
        seed_tables.seeds_by_length(methods),
        seed_tables.differences(methods),
    ]
    yield Section(
        "How reliably",
        [
            *seeds,
            *figures.seed_grids(methods),
            seed_tables.variance(methods),
            seed_tables.extremes(methods),
            seed_tables.every_run(methods),
        ],
    )
    others: list[Table | RenderedFigure] = [*figures.length_grids(methods), *figures.by_position(methods)]
    for metric in METRIC_NAMES:
        if metric != headline and any(method.has(metric) for method in methods):
            others += [] if metric == "bits_per_byte" else [figures.by_length(methods, metric)]
            others.append(tables.scores(methods, metric))
    yield Section("Other measures", others)
    details = (diagnosis_tables.diagnoses(methods), diagnosis_tables.resolutions(methods))
    yield Section(
        "Diagnostics",
        [diagnosis_tables.readings(methods), *diagnosis_figures(methods), *prediction(methods)],
        tuple(t for t in details if t.rows),
    )
    yield Section("Training", list(figures.training(methods)))


def _mistakes(method: MethodResult) -> list[dict[str, Any]]:
    """From the shortest failing lengths, where they are easiest to read, and from several seeds."""
    found = [
        {"rank": (cell.length, number), "seeds": run.label, "length": cell.length, **vars(mistake)}
        for run in method.runs
        for cell in run.scores.cells.values()
        for number, mistake in enumerate(cell.mistakes)
    ]
    return sorted(found, key=lambda entry: entry["rank"])[:_MISTAKES]


def _provenance(study: StudyResult) -> list[str]:
    folders = {run.folder.path: run.folder for method in study.methods for run in method.runs}
    configs = [folder.config() for folder in folders.values() if folder.config_file.exists()]
    return sorted(
        {
            ", ".join(f"{name} {version}" for name, version in config["versions"].items())
            + f"; device {config.get('device', 'not used yet')}; CPU threads a run: {config['threads']}"
            for config in configs
        }
    )


def _notes(study: StudyResult) -> list[tuple[str, str]]:
    notes: dict[str, list[str]] = {}
    for method in study.methods:
        limits = [
            f"out of range from length {n:,}: {why}" for n in method.all_lengths if (why := method.out_of_range(n))
        ]
        for note in [*method.entry["warnings"], *method.entry["notes"], *limits[:1]]:
            notes.setdefault(note, []).append(method.name)
    return [(", ".join(names), note) for note, names in notes.items()]


def _config(method: MethodResult) -> str:
    record = method.entry["setup"] | {key: method.entry[key] for key in ("eval", "parameters")}
    return "\n".join(f"{key} = {json.dumps(value, ensure_ascii=False)}" for key, value in record.items())


def write_page(study: StudyResult, page: Path, figure_folder: Path) -> None:
    sections = []
    with style.drawing():
        for number, group in enumerate(study.groups(), 1):
            for section in _sections(group):
                section.parts = [part for part in section.parts if isinstance(part, RenderedFigure) or part.rows]
                for part in section.parts:
                    if isinstance(part, RenderedFigure):
                        part.name += f"-{number}" * (number > 1)
                        save_picture(part, figure_folder)
                if len(study.groups()) > 1:
                    section.title += f" ({group[0].entry['unit']})"
                sections += [section] * bool(section.parts)
    html = render(
        "report.html",
        name=study.name,
        runs=len({run.folder.path for method in study.methods for run in method.runs}),
        sections=sections,
        notes=_notes(study),
        mistakes={method.name: found for method in study.methods if (found := _mistakes(method))},
        configs={method.name: _config(method) for method in study.methods},
        provenance=_provenance(study),
    )
    write_bytes(page, html.encode())


def save_picture(rendered: RenderedFigure, folder: Path) -> None:
    write_bytes(folder / f"{rendered.name}.svg", rendered.svg, durable=False)
    write_bytes(folder / f"{rendered.name}.pdf", rendered.pdf, durable=False)


def render(template: str, **values: Any) -> str:
    environment = Environment(
        loader=PackageLoader("lengthgen.report"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["base64"] = lambda data: base64.b64encode(data).decode()
    return environment.get_template(template).render(version=__version__, **values)
