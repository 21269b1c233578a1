"""A probe's tables, which the page and the terminal both show."""

import json
from statistics import fmean, median

from lengthgen.probe import tasks
from lengthgen.probe.recall import KEPT, SHORT, recalls, telling_of
from lengthgen.probe.results import ProbeResult
from lengthgen.probe.retrieval import DEPTHS
from lengthgen.probe.verdict import length_text, signed, stable_length
from lengthgen.report.kit.tables import NOTHING, Table, count, diagnosis_table
from lengthgen.store.probe_records import Answer, Cost, RecallValues

TASKS = {"passkey": "A pass key", "multikey": "One key among five"}


def _loss(probe: ProbeResult, method: str, length: int, measure: str = "loss") -> str:
    loss = probe.loss(method, length, measure)
    return "out of range" if loss is None else f"{loss:.3f}"


def _share(answers: list[Answer]) -> str:
    return f"{fmean(answer.score for answer in answers):.0%}" if answers else NOTHING


def effective_lengths(probe: ProbeResult) -> list[Table]:
    found = []
    for recall in recalls(probe):
        rows = [
            [
                name,
                *(f"{recall.score(name, length):.0%}" for length in [SHORT, *recall.lengths]),
                length_text(recall.effective_length(name), recall),
            ]
            for name in probe.methods
        ]
        header = ["method", count(recall.short) if recall.short else "alone", *map(count, recall.lengths)]
        note = (
            f"Scores on {len(recall.base):,} questions, by length. The effective length is the longest up to which a "
            f"method keeps {KEPT:.0%} of the stock model's first score. Brackets hold its 95% interval, and + marks "
            "the longest length tested." + " The model was asked through its chat template." * probe.record.chat
        )
        found.append(Table(f"Recall on {recall.about}", note, [*header, "effective length"], rows))
    return found


def recall_by_task(probe: ProbeResult) -> Table:
    """The user's questions have a row for each depth."""
    telling, lengths, rows = telling_of(probe), probe.lengths_of("recall"), []
    for task, title in tasks.TASKS.items():
        for name in probe.methods if task in telling.tasks else ["stock"]:
            short = [answer for answer in probe.replies("short", name) if answer.task == task]
            if task not in telling.tasks:
                rows += [[f"{title}: tells nothing", name, _share(short), *[NOTHING] * len(lengths)]] * bool(short)
                continue
            long = [(place, a) for place, a in probe.placed_replies("recall", name) if a.task == task]
            for depths in sorted({tuple(place.depths) for place, _ in long}):
                cells = [[a for place, a in long if (place.length, *place.depths) == (n, *depths)] for n in lengths]
                cells.insert(0, [answer for answer in short if answer.label in telling.labels])
                rows.append([title + "".join(f", at {depth}%" for depth in depths), name, *map(_share, cells)])
    note = "The share of the references in the model's answers. A task that it fails when short is not asked again."
    return Table("Recall by task", note, ["task", "method", "short", *map(count, lengths)], rows, (0, 1))


def key_losses(probe: ProbeResult) -> Table:
    keys, lengths = sum(map(sum, probe.key_tokens())), probe.lengths_of("loss")
    rows = [
        [name, *(f"{fmean(found):.3f}" if (found := probe.key_losses(name, n)) else NOTHING for n in lengths)]
        for name in probe.methods * bool(keys)
    ]
    judge = probe.record.judge or "the stock model"
    note = (
        f"LongPPL's loss, on the {keys:,} targets that {judge} predicts well only from far context, of which it read "
        f"up to {max(probe.lengths_of('key_tokens'), default=0):,} tokens."
    )
    return Table("Loss on key tokens", note, ["method", *map(count, lengths)], rows)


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
        [
            name,
            f"{loss:.3f}",
            _share(probe.replies("screened_recall", name)),
            "measured in full" * (name in probe.methods),
        ]
        for loss, name in ranked
    ]
    note = "On passages that no other table uses. The best method that sees the whole input always goes on."
    return Table("Screening", note, ["method", f"loss at {longest:,}", "recall", ""], rows, (0, 3))


def costs(probe: ProbeResult) -> Table:
    longest, rows, devices = probe.lengths[-1], [], dict[str, str]()

    def timed(figure: float, taken: list[Cost]) -> str:
        """A figure, with a letter for each device behind it if the probe had several."""
        letters = sorted({devices.setdefault(cost.device, chr(ord("A") + len(devices))) for cost in taken})
        return f"{figure:.3g}" + f" ({', '.join(letters)})" * (len(probe.devices()) > 1)

    for name, entry in probe.record.methods.items():
        if not (found := probe.costs("screening", name, longest) or probe.costs("loss", name, longest)):
            continue
        memory, decoded, decoding_costs = max(cost.memory or 0 for cost in found), [], []
        for measure in ("screened_recall", "recall"):
            decoded += [each for each in probe.values(RecallValues, measure, name, longest) if each.step_seconds]
            decoding_costs += probe.costs(measure, name, longest)
        rows.append(
            [
                name,
                ", ".join(f"{key} {value:g}" for key, value in entry.settings.items()),
                "yes" if entry.sees_all else "no",
                timed(median(cost.seconds for cost in found), found),
                f"{memory / 1e9:.2f}" if memory else NOTHING,
                timed(1 / median(each.step_seconds for each in decoded), decoding_costs) if decoded else NOTHING,
                f"{max(each.cache_bytes for each in decoded) / 1e6:,.0f}" if decoded else NOTHING,
                signed(probe.short_cost(name)) if name in probe.methods else NOTHING,
            ]
        )
    header = [
        "method",
        "settings",
        "sees all",
        "seconds",
        "peak GB",
        "tokens a second",
        "cache MB",
        f"loss added at {probe.reference:,}",
    ]
    where = f", on {''.join(devices)}."
    if len(probe.devices()) > 1:
        legend = " ".join(f"{letter} is {device}." for device, letter in devices.items())
        where = f". The probe ran on several devices, so compare only figures with the same letter. {legend}"
    note = (
        f"One pass over {longest:,} tokens, and decoding after those{where} The peak includes the model. For decoding, "
        "truncate cuts the prompt once."
    )
    return Table("Settings and costs", note, header, rows, (0, 1))


def config_entries(probe: ProbeResult) -> Table:
    methods = probe.record.methods
    rows = [[name, json.dumps(entry)] for name, method in methods.items() if (entry := method.rope_parameters)]
    note = (
        "transformers does these by itself. Pass the whole entry, since it replaces the model's own, or that of its "
        "global layers. `lengthgen export` does so for you."
    )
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
