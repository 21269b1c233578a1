"""Puts a probe's report together."""

from collections.abc import Iterator

from lengthgen.probe.report import figures, tables, verdict
from lengthgen.probe.report.choice import Findings
from lengthgen.probe.report.results import ProbeResult
from lengthgen.probe.report.sheets import write_sheets
from lengthgen.report.kit.page import Section, write_report
from lengthgen.store.probe_folder import ProbeFolder


def publish_probe(folder: ProbeFolder) -> Findings:
    """Write the CSV files, the figures and the page."""
    probe = ProbeResult(folder.manifest(), folder.manifest_file)
    findings = Findings(probe)
    write_sheets(findings, folder)
    write_report(
        folder.report,
        folder.figures,
        "probe.html",
        _sections(findings),
        tables=folder.tables,
        name=probe.record.model,
        record=probe.record,
        devices=probe.devices(),
        notes=[],
        verdict=list(verdict.sentences(findings)),
        usage=verdict.usage(findings),
    )
    return findings


def _sections(findings: Findings) -> Iterator[Section]:
    """Yield the report's sections. Every table and figure is listed here."""
    probe = findings.probe
    curves = figures.recall_by_length(findings)
    yield Section("Recall", [*tables.effective_lengths(findings), *curves, tables.recall_by_task(findings)])
    losses = [*figures.loss_by_length(probe), *figures.gains(probe), *figures.loss_by_position(probe)]
    yield Section("Loss", [tables.losses(probe), tables.key_losses(probe), *losses], [tables.every_passage(probe)])
    yield Section("Retrieval", [*tables.pass_keys(probe)])
    yield Section("Methods", [tables.screening(probe), tables.costs(probe), tables.config_entries(probe)])
    yield Section("Diagnostics", [tables.diagnoses(probe), *figures.gradient(probe)])
