"""A probe's tables, which the page and the terminal both show."""

import json
from statistics import fmean, median

from lengthgen.probe.results import ProbeResult
from lengthgen.probe.retrieval import DEPTHS
from lengthgen.probe.verdict import signed, stable_length
from lengthgen.report.kit.tables import NOTHING, Table, count, diagnosis_table

TASKS = {"passkey": "A pass key", "multikey": "One key among five"}


def _loss(probe: ProbeResult, method: str, length: int, measure: str = "loss") -> str:
    loss = probe.loss(method, length, measure)
    return "out of range" if loss is None else f"{loss:.3f}"


def losses(probe: ProbeResult) -> Table:
    lengths = sorted({*probe.lengths, probe.reference}) if probe.lengths_of("loss") else []
    longest, passages = probe.lengths[-1], len(probe.losses("truncate", probe.reference))
    rows = [
        [
            name,
            *(_loss(probe, name, length) for length in lengths),
            count(stable_length(probe, name)),
            NOTHING if name == "truncate" else signed(probe.gain(name, longest)),
        ]
        for name in probe.methods * bool(lengths)
    ]
    return Table(
        "Loss as the context grows",
        f"Nats a token on the same last {probe.record.targets:,} tokens of {passages} "
        f"passage{'s' * (passages != 1)}. Each method is set for {longest:,} tokens. "
        "Intervals are 95%, paired by passage.",
        ["method", *map(count, lengths), "stable up to", f"gain over truncation at {longest:,}"],
        rows,
    )


def every_passage(probe: ProbeResult) -> Table:
    rows = [
        [name, count(length), "  ".join(f"{loss:.3f}" for loss in found)]
        for name in probe.methods
        for length in probe.lengths
        if (found := probe.losses(name, length))
    ]
    return Table("Every passage's loss", "", ["method", "length", "passages"], rows, (0, 2))


def screening(probe: ProbeResult) -> Table:
    longest, methods = probe.lengths[-1], probe.record.methods
    ranked = sorted((loss, name) for name in methods if (loss := probe.loss(name, longest, "screening")) is not None)
    rows = [
        [name, f"{loss:.3f}", "chosen" if name == probe.chosen else "measured in full" * (name in probe.methods)]
        for loss, name in ranked
    ]
    note = "On passages that no other table uses. The best method that sees the whole input always goes on."
    return Table("Screening", note, ["method", f"loss at {longest:,}", ""], rows, (0, 2))


def costs(probe: ProbeResult) -> Table:
    longest, rows = probe.lengths[-1], []
    for name, entry in probe.record.methods.items():
        found = probe.costs("screening", name, longest) or probe.costs("loss", name, longest)
        if found:
            memory = max(cost.memory or 0 for cost in found)
            rows.append(
                [
                    name,
                    ", ".join(f"{key} {value:g}" for key, value in entry.settings.items()),
                    "yes" if entry.sees_all else "no",
                    f"{median(cost.seconds for cost in found):.3g}",
                    f"{memory / 1e9:.2f}" if memory else NOTHING,
                    signed(probe.short_cost(name)) if name in probe.methods else NOTHING,
                ]
            )
    header = ["method", "settings", "sees all", "seconds", "peak GB", f"loss added at {probe.reference:,}"]
    note = f"One pass over {longest:,} tokens on {probe.record.device}. Memory includes the model."
    return Table("Settings and costs", note, header, rows, (0, 1))


def config_entries(probe: ProbeResult) -> Table:
    methods = probe.record.methods
    rows = [[name, json.dumps(entry)] for name, method in methods.items() if (entry := method.rope_parameters)]
    note = "transformers does these by itself. Pass the whole entry, since it replaces the model's own."
    return Table("Config entries", note, ["method", "rope_parameters"], rows, (0, 1))


def retrieval(probe: ProbeResult, task: str) -> Table:
    rows = []
    for name in probe.methods:
        for length in probe.lengths_of("retrieval"):
            answers = [answer for answer in probe.answers(name, length) if answer.task == task]
            groups = [[answer for answer in answers if answer.depth == depth] for depth in DEPTHS] if answers else []
            cells = [
                f"{sum(a.right for a in some)} of {len(some)} ({fmean(a.gain for a in some):+.1f})" for some in groups
            ]
            rows += [[name, count(length) + " (control)" * (length <= probe.trained), *cells]] * bool(cells)
    return Table(
        f"Retrieval: {TASKS[task].lower()}",
        "Answers that greedy decoding gets right. In brackets, the nats by which the needle raises the answer's "
        "log-probability over the same prompt without it. Near 0, the needle was not used.",
        ["method", "length", *(f"at {depth}% of the text" for depth in DEPTHS)],
        rows,
    )


def diagnoses(probe: ProbeResult) -> Table:
    rows = [([name], length, found) for name in probe.methods for length, found in probe.diagnoses(name)]
    return diagnosis_table(["method"], rows)
