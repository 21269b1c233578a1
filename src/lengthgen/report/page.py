"""Lays out a study's report."""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path

from lengthgen.errors import shorten
from lengthgen.metrics import describe_metric, in_report_order
from lengthgen.report import choices, comparisons, diagnoses, score_figures, score_tables, study_forecasts
from lengthgen.report.kit.page import Section, write_report
from lengthgen.report.kit.plots import RenderedFigure, find_fonts
from lengthgen.report.kit.tables import Table
from lengthgen.report.results import MethodResult, RunResult, StudyResult
from lengthgen.report.score_tables import cells_of
from lengthgen.store.records import dump_record
from lengthgen.store.run_folder import RunFolder
from lengthgen.store.run_records import LengthScores, Mistake

_MOST_MISTAKES = 6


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
            *score_figures.by_swept_number(methods),
            diagnoses.certificates(methods),
        ],
    )
    yield Section("Forecast", [*study_forecasts.tables(methods), *study_forecasts.figures(methods)])
    yield Section(
        "How reliably",
        [
            *score_figures.by_method(methods),
            score_tables.seeds_by_length(methods),
            comparisons.seeds_won(methods, baseline),
            comparisons.differences(methods, baseline),
            *score_figures.seed_grids(methods),
            score_tables.variance(methods),
            score_tables.extremes(methods),
            score_tables.every_run(methods),
        ],
        [comparisons.mean_differences(methods, baseline)],
    )
    others: list[Table | RenderedFigure] = [*score_figures.length_grids(methods), *score_figures.by_position(methods)]
    others += score_figures.by_place(methods)
    for name in in_report_order(name for method in methods for name in method.measured):
        if name != headline:
            if describe_metric(name).plotted:
                others.append(score_figures.by_length(methods, name))
            others.append(score_tables.scores(methods, name))
    yield Section("Other measures", others)
    yield Section(
        "Diagnostics",
        [diagnoses.readings(methods), *diagnoses.figures(methods), *diagnoses.prediction(methods)],
        [diagnoses.every_diagnosis(methods), diagnoses.resolutions(methods)],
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
    yield Section("Settings", [choices.derived_values(methods)])
    yield Section("Tuning", [choices.tuning(methods)], [choices.trials(methods)])
    yield Section("Training", [*score_figures.training(methods), *study_forecasts.during_training(methods)])


def _sections_of_all_groups(study: StudyResult) -> Iterator[Section]:
    """Yield each group's sections. Where there are several groups, titles and file names tell them apart."""
    groups = study.groups()
    labels = [group[0].record.suite or group[0].record.unit for group in groups]
    for number, (group, label) in enumerate(zip(groups, labels, strict=True), 1):
        if labels.count(label) > 1:
            label = shorten(", ".join(method.name for method in group))
        for section in _qualified_sections(group, study.baseline):
            if len(groups) > 1:
                section.title += f" ({label})"
            for part in section.parts:
                if isinstance(part, RenderedFigure) and number > 1:
                    part.name += f"-{number}"
            yield section


def _mistakes(method: MethodResult) -> list[tuple[RunResult, LengthScores, Mistake]]:
    """Pick mistakes to show: from the shortest failing lengths, where they are easiest to read, and several seeds."""
    ranked = []
    for run, cell in cells_of(method):
        for place, mistake in enumerate(cell.mistakes):
            ranked.append(((cell.length, cell.second_length or 0, place), run, cell, mistake))
    ranked.sort(key=lambda entry: entry[0])
    return [(run, cell, mistake) for _, run, cell, mistake in ranked[:_MOST_MISTAKES]]


def _provenance(folders: Iterable[RunFolder]) -> list[str]:
    """A line for each set of versions, device and threads that some run was trained with."""
    lines = set()
    for folder in folders:
        if folder.config_file.exists():
            config = folder.config()
            versions = ", ".join(f"{name} {version}" for name, version in config.versions.items()) or "versions unknown"
            lines.add(f"{versions}; device {config.device or 'not used yet'}; CPU threads per run: {config.threads}")
    return sorted(lines)


def _notes(study: StudyResult) -> list[tuple[str, str]]:
    """Each note for the reader, after the name of the study or of the methods that it concerns."""
    owners: dict[str, list[str]] = {}
    for method in study.methods:
        notes = [*method.record.warnings, *method.record.notes]
        too_long = [length for length in method.all_lengths if method.out_of_range(length)]
        if too_long:
            notes.append(f"out of range from length {too_long[0]:,}: {method.out_of_range(too_long[0])}")
        for note in notes:
            owners.setdefault(note, []).append(method.name)
    return [
        *((study.name, note) for note in study.notes()),
        *((", ".join(names), note) for note, names in owners.items()),
        *((study.name, note) for note in font_notes(study)),
    ]


def _config(method: MethodResult) -> str:
    """Write a method's resolved settings, with a line for each table."""
    tables = dump_record(method.record.spec) | {"parameters": method.record.parameters}
    return "\n".join(f"{key} = {json.dumps(value, ensure_ascii=False)}" for key, value in tables.items())


def _labels(study: StudyResult) -> str:
    """All of the user's text that the figures draw."""
    text = "".join(method.name + method.record.unit for method in study.methods)
    for _, cell in cells_of(*study.methods):
        if cell.diagnosis and cell.diagnosis.maps:
            text += "".join(cell.diagnosis.maps.tokens)
    return text


def font_notes(study: StudyResult) -> list[str]:
    """Warn if the figures need letters that no installed font has."""
    _, missing = find_fonts(_labels(study))
    if not missing:
        return []
    return [
        f"No installed font has the letters {shorten(missing, 20)}, so the figures show boxes in their place. "
        "Install one that has them, such as a Noto font, and make the report again."
    ]


def write_page(study: StudyResult, page: Path, tables: Path | None = None) -> None:
    """Write a study's page, with its figures and, if there is a folder for them, its tables as LaTeX."""
    folders = {run.folder.path: run.folder for method in study.methods for run in method.runs}  # methods may share runs
    mistakes = {method.name: _mistakes(method) for method in study.methods}
    write_report(
        page,
        tables,
        "study.html",
        _sections_of_all_groups(study),
        _labels(study),
        name=study.name,
        hidden=study.hidden,
        selects=any(method.record.select for method in study.methods),
        runs=len(folders),
        notes=_notes(study),
        mistakes={name: found for name, found in mistakes.items() if found},
        configs={method.name: _config(method) for method in study.methods},
        provenance=_provenance(folders.values()),
    )
