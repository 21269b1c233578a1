"""Tables of certificates and diagnostics."""

from lengthgen.report.kit.tables import Table, count, diagnosis_table
from lengthgen.report.results import MethodResult, RunResult
from lengthgen.report.score_tables import cells_of
from lengthgen.store.run_records import RunDiagnosis


def certificates(methods: list[MethodResult]) -> Table:
    rows = []
    claims = []
    for method in methods:
        for run in method.runs:
            found = run.scores.certificate
            if found is None:
                continue
            outcome = "not certified"
            if found.certified:
                outcome = f"certified {found.scope}"
                claims += [found.claim, *found.assumptions]
            wrong = found.counterexample
            if wrong:
                outcome += f": on {wrong.problem}, expected {wrong.expected} and decoded {wrong.decoded}"
            margins = [f"{found.smallest_margin:.3g}", f"{found.required_margin:.3g}"]
            rows.append([method.name, run.label, outcome, count(found.contexts), *margins, found.weights_sha256[:12]])
    header = ["method", "seeds", "outcome", "contexts", "smallest margin", "required", "weights' SHA-256"]
    return Table("Certificates", " ".join(dict.fromkeys(claims)), header, rows, words=(0, 1, 2))


def diagnoses_of(method: MethodResult) -> list[tuple[RunResult, int, RunDiagnosis]]:
    """Each of a method's diagnoses, with its run and its length."""
    return [(run, cell.length, cell.diagnosis) for run, cell in cells_of(method) if cell.diagnosis]


def longest_diagnoses(method: MethodResult) -> list[tuple[RunResult, RunDiagnosis]]:
    """Each run with its diagnosis at the longest length at which any run has one."""
    found = diagnoses_of(method)
    longest = max((length for _, length, _ in found), default=0)
    return [(run, diagnosis) for run, length, diagnosis in found if length == longest]


def diagnoses(methods: list[MethodResult], one_run: bool = False) -> Table:
    """Tabulate every diagnosis. For `one_run`, as a terminal shows it, the seeds and readings are left out."""
    rows = []
    for method in methods:
        for run in method.runs:
            names = [method.name] if one_run else [method.name, run.label]
            cells = filter(None, map(run.cell, method.all_lengths))
            rows += [(names, cell.length, cell.diagnosis) for cell in cells if cell.diagnosis]
    return diagnosis_table(["method"] if one_run else ["method", "seeds"], rows, readings=not one_run)


def readings(methods: list[MethodResult]) -> Table:
    """Tabulate, for each method, what a typical seed's diagnosis says in words."""
    rows = []
    for method in methods:
        seeds = sorted((found.fields["99"], run.label, found.reading) for run, found in longest_diagnoses(method))
        if seeds:
            _, label, reading = seeds[len(seeds) // 2]
            rows.append([method.name, label, reading])
    note = "At the longest diagnosed length, for the seed with the median receptive field."
    return Table("Why", note, ["method", "seeds", "reading"], rows, words=(0, 1, 2))


def resolutions(methods: list[MethodResult]) -> Table:
    rows = []
    for method in methods:
        for run, length, diagnosis in diagnoses_of(method):
            for layer, heads in zip(diagnosis.layer_numbers, diagnosis.resolution, strict=True):
                by_head = "  ".join(f"{value:.3g}" for value in heads)
                rows.append([method.name, run.label, count(length), str(layer), by_head])
    header = ["method", "seeds", "length", "layer", "heads"]
    return Table("Resolution by layer and head", "", header, rows, words=(0, 1, 4))
