"""Lays out a study's report."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from lengthgen.errors import shorten
from lengthgen.metrics import describe_metric, in_report_order
from lengthgen.report import choices, comparisons, diagnosis_tables, score_figures, score_tables, seed_tables
from lengthgen.report.diagnosis_figures import diagnosis_figures
from lengthgen.report.kit.fonts import find_fonts
from lengthgen.report.kit.page import Section, write_report
from lengthgen.report.kit.style import RenderedFigure
from lengthgen.report.kit.tables import Table
from lengthgen.report.prediction import prediction
from lengthgen.report.results import MethodResult, StudyResult
from lengthgen.report.sweep_figures import by_swept_number
from lengthgen.store.records import dump_record
from lengthgen.store.run_records import LengthScores

_MISTAKES = 6


def _sections(methods: list[MethodResult], baseline: str | None) -> Iterator[Section]:
    """Yield the report's sections for methods that share an axis. Every table and figure is listed here."""
    headline = methods[0].metric
    yield Section(
        "Result",
        [
            score_tables.verdicts(methods),
            score_figures.by_length(methods, headline),
            score_tables.scores(methods, headline),
            comparisons.context_gains(methods),
            *by_swept_number(methods),
            diagnosis_tables.certificates(methods),
        ],
    )
    yield Section(
        "How reliably",
        [
            *score_figures.by_method(methods),
            seed_tables.seeds_by_length(methods),
            comparisons.seeds_won(methods, baseline),
            comparisons.differences(methods, baseline),
            *score_figures.seed_grids(methods),
            seed_tables.variance(methods),
            seed_tables.extremes(methods),
            seed_tables.every_run(methods),
        ],
        [comparisons.mean_differences(methods, baseline)],
    )
    others: list[Table | RenderedFigure] = [*score_figures.length_grids(methods), *score_figures.by_position(methods)]
    for name in in_report_order(name for method in methods for name in method.measured):
        if name != headline:
            others += [score_figures.by_length(methods, name)] if describe_metric(name).plotted else []
            others.append(score_tables.scores(methods, name))
    yield Section("Other measures", others)
    yield Section(
        "Diagnostics",
        [diagnosis_tables.readings(methods), *diagnosis_figures(methods), *prediction(methods)],
        [diagnosis_tables.diagnoses(methods), diagnosis_tables.resolutions(methods)],
    )


def _qualified_sections(methods: list[MethodResult], baseline: str | None) -> Iterator[Section]:
    """Yield all sections. Whatever shows scores says how they were chosen, and the first section has the captions."""
    for place, section in enumerate(_sections(methods, baseline)):
        caveats = choices.caveats(methods, captions=place == 0)
        for part in (*section.parts, *section.folded):
            if isinstance(part, Table):
                part.note += caveats
            else:
                part.caption += choices.caveats(methods)
        yield section
    yield Section("Tuning", [choices.tuning(methods)], [choices.trials(methods)])
    yield Section("Training", list(score_figures.training(methods)))


def _sections_of_all_groups(study: StudyResult) -> Iterator[Section]:
    """Yield each group's sections. Where there are several groups, titles and file names tell them apart."""
    groups = study.groups()
    labels = [group[0].record.suite or group[0].record.unit for group in groups]
    for number, group in enumerate(groups, 1):
        if labels.count(label := labels[number - 1]) > 1:
            label = shorten(", ".join(method.name for method in group))
        for section in _qualified_sections(group, study.baseline):
            section.title += f" ({label})" * (len(groups) > 1)
            for part in section.parts:
                if isinstance(part, RenderedFigure):
                    part.name += f"-{number}" * (number > 1)
            yield section


def _size(cell: LengthScores) -> str:
    return f"{cell.length:,}" + (f" × {cell.second_length:,}" if cell.second_length else "")


def _mistakes(method: MethodResult) -> list[dict[str, Any]]:
    """Pick mistakes to show: from the shortest failing lengths, where they are easiest to read, and several seeds."""
    found = [
        {
            "rank": (cell.length, cell.second_length or 0, number),
            "seeds": run.label,
            "length": _size(cell),
            **vars(mistake),
        }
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
            (", ".join(f"{name} {version}" for name, version in config.versions.items()) or "versions unknown")
            + f"; device {config.device or 'not used yet'}; CPU threads a run: {config.threads}"
            for config in configs
        }
    )


def _notes(study: StudyResult) -> list[tuple[str, str]]:
    notes: dict[str, list[str]] = {}
    for method in study.methods:
        limits = [
            f"out of range from length {n:,}: {why}" for n in method.all_lengths if (why := method.out_of_range(n))
        ]
        for note in [*method.record.warnings, *method.record.notes, *limits[:1]]:
            notes.setdefault(note, []).append(method.name)
    return [
        *((study.name, note) for note in study.notes()),
        *((", ".join(names), note) for note, names in notes.items()),
    ]


def _config(method: MethodResult) -> str:
    record = dump_record(method.record.setup) | {"eval": method.record.eval, "parameters": method.record.parameters}
    record |= {"imports": method.record.imports} if method.record.imports else {}
    return "\n".join(f"{key} = {json.dumps(value, ensure_ascii=False)}" for key, value in record.items())


def _labels(study: StudyResult) -> str:
    """All of the user's text that the figures draw."""
    cells = (cell for method in study.methods for run in method.runs for cell in run.scores.cells.values())
    tokens = {token for cell in cells if cell.diagnosis and cell.diagnosis.maps for token in cell.diagnosis.maps.tokens}
    return "".join([*(method.name + method.record.unit for method in study.methods), *sorted(tokens)])


def font_notes(study: StudyResult) -> list[str]:
    """Warn if the figures need letters that no installed font has."""
    missing = find_fonts(_labels(study)).missing
    return [
        f"No installed font has the letters {shorten(missing, 20)}, so the figures show boxes in their place. "
        "Install one that has them, such as a Noto font, and make the report again."
    ] * bool(missing)


def write_page(study: StudyResult, page: Path, figure_folder: Path, table_folder: Path | None = None) -> None:
    write_report(
        page,
        figure_folder,
        "study.html",
        _sections_of_all_groups(study),
        _labels(study),
        tables=table_folder,
        name=study.name,
        hidden=study.hidden,
        selects=any(method.record.select for method in study.methods),
        runs=len({run.folder.path for method in study.methods for run in method.runs}),
        notes=[*_notes(study), *((study.name, note) for note in font_notes(study))],
        mistakes={method.name: found for method in study.methods if (found := _mistakes(method))},
        configs={method.name: _config(method) for method in study.methods},
        provenance=_provenance(study),
    )
