"""Writes a report: one HTML file that opens offline, with its figures and LaTeX tables beside it for a paper."""

import base64
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from lengthgen.report.kit.latex import write_tables
from lengthgen.report.kit.plots import RenderedFigure, drawing
from lengthgen.report.kit.tables import Table, count
from lengthgen.store.outputs import Outputs
from lengthgen.version import __version__


@dataclass
class Section:
    """A heading with its tables and figures. Empty tables are left out, and so is a section with nothing else."""

    title: str
    parts: Sequence[Table | RenderedFigure]
    folded: Sequence[Table] = ()
    """Long tables, shown on a click."""


def write_report(
    page: Path, tables: Path | None, template: str, sections: Iterator[Section], labels: str = "", **values: Any
) -> None:
    """Draw the sections, save their figures in a folder beside the page, and fill a template with them and `values`.

    `tables` is a folder for the tables as LaTeX. `sections` must be a generator, so that its figures are drawn here,
    in the report's style. `labels` is the user's text in them.
    """
    outputs = Outputs(page.parent)
    outputs.require_free(page)
    shown = []
    with drawing(labels):
        for section in sections:
            parts = [part for part in section.parts if isinstance(part, RenderedFigure) or part.rows]
            if parts:
                shown.append(Section(section.title, parts, [table for table in section.folded if table.rows]))
    parts = [part for section in shown for part in (*section.parts, *section.folded)]
    _replace_figures([part for part in parts if isinstance(part, RenderedFigure)], outputs)
    if tables is not None:
        write_tables([part for part in parts if isinstance(part, Table)], tables)
    outputs.write(page, render(template, sections=shown, **values).encode())


def render(template: str, **values: Any) -> str:
    return _templates().get_template(template).render(version=__version__, **values)


def _replace_figures(figures: list[RenderedFigure], outputs: Outputs) -> None:
    """Save the figures in place of an earlier report's. A name that a file of the user's has is passed over."""
    folder = outputs.folder / "figures"
    written: list[Path] = []
    for figure in figures:
        svg = outputs.free_name(folder / f"{figure.name}.svg", written)
        pdf = outputs.free_name(folder / f"{figure.name}.pdf", written)
        outputs.write(svg, figure.svg, durable=False)
        outputs.write(pdf, figure.pdf, durable=False)
        figure.name = pdf.stem  # the page names this file
        written += [svg, pdf]
    outputs.remove_others(folder, written)


def save_figure(figure: RenderedFigure, folder: Path) -> None:
    outputs = Outputs(folder)
    outputs.write(folder / f"{figure.name}.svg", figure.svg, durable=False)
    outputs.write(folder / f"{figure.name}.pdf", figure.pdf, durable=False)


@cache
def _templates() -> Environment:
    environment = Environment(
        loader=PackageLoader("lengthgen.report"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["base64"] = lambda data: base64.b64encode(data).decode()
    environment.filters["count"] = count
    environment.filters["split_at_code"] = re.compile(r"`([^`]+)`").split
    return environment
