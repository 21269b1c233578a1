"""A probe's tables, which the page and the terminal both show."""

import json
from collections.abc import Iterator
from itertools import product
from statistics import fmean, median

from lengthgen.probe.quizzes.pass_keys import DEPTHS, PASS_KEY_TASKS
from lengthgen.probe.quizzes.tasks import TASKS
from lengthgen.probe.report.choice import KEPT, SHORT, ranked
from lengthgen.probe.report.results import PassKeyAnswer, ProbeResult
from lengthgen.probe.report.verdict import counted, effective_length_text, signed
from lengthgen.report.kit.tables import NOTHING, Table, count, diagnosis_table
from lengthgen.store.forecast_records import Estimate
from lengthgen.store.probe_folder import Answer, Cost, RecallValues


def _share(answers: list[Answer]) -> str:
    return f"{fmean(answer.score for answer in answers):.0%}" if answers else NOTHING


def _loss_cell(probe: ProbeResult, name: str, length: int, losses: list[float]) -> str:
    if not losses:
        return "out of range" if (name, length) in probe.out_of_range else NOTHING
    return f"{fmean(losses):.3f}*" if probe.is_cut_short(name, length) else f"{fmean(losses):.3f}"


def _gain_cell(probe: ProbeResult, name: str) -> str:
    gain = probe.gain(name, probe.longest)
    if name == "truncate" or gain is None:
        return NOTHING
    return f"{signed(gain)}*" if probe.is_cut_short(name, probe.longest) else signed(gain)


def _left_unmeasured(probe: ProbeResult) -> str:
    """Explain the cells of a table of losses that were measured in part, or not at all."""
    cells = [cell for cell in product(probe.methods, probe.lengths) if cell not in probe.out_of_range]
    note = ""
    if any(probe.is_cut_short(*cell) for cell in cells):
        note += " A star marks a method that collapsed on the first passages, and was measured only on those."
    if not all(probe.losses(*cell) for cell in cells):
        note += " To fill in a method's other lengths, name it in --methods."
    return note


def effective_lengths(probe: ProbeResult) -> Iterator[Table]:
    for recall in probe.recalls:
        rows = []
        for name in probe.methods:
            scores = [f"{recall.score(name, length):.0%}" for length in [SHORT, *recall.lengths]]
            rows.append([name, *scores, effective_length_text(recall, name)])
        header = ["method", count(recall.short) if recall.short else "alone", *map(count, recall.lengths)]
        note = (
            f"Scores on {len(recall.base):,} questions, by length. The effective length is the longest up to which a "
            f"method keeps {KEPT:.0%} of the stock model's first score. Brackets hold its 95% interval, and + marks "
            "the longest length tested."
        )
        if probe.record.chat:
            note += " The model was asked through its chat template."
        yield Table(f"Recall on {recall.about}", note, [*header, "effective length"], rows)


def recall_by_task(probe: ProbeResult) -> Table:
    lengths = probe.lengths_of("recall")
    rows = []
    for task, title in TASKS.items():
        short = [answer for answer in probe.answers("short", "stock") if answer.task == task]
        if task in probe.informative.tasks:
            rows += [row for name in probe.methods for row in _task_rows(probe, task, name)]
        elif short:
            rows.append([f"{title}: left out", "stock", _share(short), *[NOTHING] * len(lengths)])
    note = "The share of the references in the model's answers. A task that it fails when short is not asked again."
    return Table("Recall by task", note, ["task", "method", "short", *map(count, lengths)], rows, (0, 1))


def _task_rows(probe: ProbeResult, task: str, name: str) -> Iterator[list[str]]:
    """Yield a method's row for a built-in task, or its row for each depth of the user's documents."""
    labels = probe.informative.labels
    short = [answer for answer in probe.answers("short", name) if answer.task == task and answer.label in labels]
    by_depth: dict[tuple[int, ...], dict[int, list[Answer]]] = {}
    for place, answer in probe.placed_answers("recall", name):
        if answer.task == task:
            by_depth.setdefault(tuple(place.depths), {}).setdefault(place.length, []).append(answer)
    for depths, by_length in sorted(by_depth.items()):
        title = f"{TASKS[task]}, at {depths[0]}%" if depths else TASKS[task]
        cells = [_share(by_length.get(length, [])) for length in probe.lengths_of("recall")]
        yield [title, name, _share(short), *cells]


def key_losses(probe: ProbeResult) -> Table:
    keys = sum(map(sum, probe.key_tokens()))
    lengths = probe.lengths_of("loss")
    rows = [[name, *(_loss_cell(probe, name, n, probe.key_losses(name, n)) for n in lengths)] for name in probe.methods]
    judge = probe.record.judge or "the stock model"
    note = (
        f"LongPPL's loss, on the {counted(keys, 'target')} that {judge} predicts well only from far context, "
        f"of which it read up to {max(probe.lengths_of('key_tokens'), default=0):,} tokens.{_left_unmeasured(probe)}"
    )
    return Table("Loss on key tokens", note, ["method", *map(count, lengths)], rows if keys else [])


def losses(probe: ProbeResult) -> Table:
    lengths = sorted({*probe.lengths, probe.reference})
    rows = []
    for name in probe.methods:
        cells = [_loss_cell(probe, name, length, probe.losses(name, length)) for length in lengths]
        rows.append([name, *cells, count(probe.stable_length(name)), _gain_cell(probe, name)])
    passages = counted(len(probe.losses("truncate", probe.reference)), "passage")
    note = (
        f"Nats per token on the same last {probe.record.targets:,} tokens of {passages}. Each method is set for "
        f"{probe.longest:,} tokens. Intervals are 95%, paired by passage.{_left_unmeasured(probe)}"
    )
    header = ["method", *map(count, lengths), "stable up to", f"gain over truncation at {probe.longest:,}"]
    return Table("Loss as the context grows", note, header, rows if probe.lengths_of("loss") else [])


def every_passage(probe: ProbeResult) -> Table:
    rows = []
    for name, length in product(probe.methods, probe.lengths):
        found = probe.losses(name, length)
        if found:
            rows.append([name, count(length), "  ".join(f"{loss:.3f}" for loss in found)])
    return Table("Every passage's loss", "", ["method", "length", "passages"], rows, (0, 2))


def forecasts(probe: ProbeResult) -> Table:
    def cell(estimate: Estimate | None, form: str) -> str:
        if estimate is None:
            return NOTHING
        return f"{estimate.value:{form}} ({estimate.low:{form}} to {estimate.high:{form}})"

    found = probe.forecasts()
    rows = []
    for name in ranked({name: probe.screened(name) for name in found}):
        cells = [cell(found[name].get("loss_change"), "+z.2f"), cell(found[name].get("recall"), ".0%")]
        rows.append([name, *cells, "measured in full" if name in probe.methods else ""])
    note = (
        f"Forecast for {probe.longest:,} tokens from short stand-ins, and not measured. The change is in nats per "
        "token, from the stock model's loss at its trained length. The text is used in no other table."
    )
    header = ["method", "forecast change in loss", "forecast recall", ""]
    return Table("Screening by forecast", note, header, rows, (0, 3))


def screening(probe: ProbeResult) -> Table:
    by_method = {name: probe.loss(name, probe.longest, "screening") for name in probe.record.methods}
    rows = []
    for loss, name in sorted((loss, name) for name, loss in by_method.items() if loss is not None):
        outcome = "measured in full" if name in probe.methods else ""
        rows.append([name, f"{loss:.3f}", _share(probe.answers("screened_recall", name)), outcome])
    note = "On passages that no other table uses. The best method that sees the whole input always goes on."
    return Table("Screening", note, ["method", f"loss at {probe.longest:,}", "recall", ""], rows, (0, 3))


def costs(probe: ProbeResult) -> Table:
    longest = probe.longest
    several_devices = len(probe.devices()) > 1
    letters: dict[str, str] = {}

    def timed(figure: float, taken: list[Cost]) -> str:
        """Write a figure, with a letter for each device behind it if the probe had several."""
        own = sorted({letters.setdefault(cost.device, chr(ord("A") + len(letters))) for cost in taken})
        return f"{figure:.3g} ({', '.join(own)})" if several_devices else f"{figure:.3g}"

    rows = []
    for name, entry in probe.record.methods.items():
        passes = probe.costs("screening", name, longest) or probe.costs("loss", name, longest)
        if not passes:
            continue
        settings = ", ".join(f"{key} {value:g}" for key, value in entry.settings.items())
        seconds = timed(median(cost.seconds for cost in passes), passes)
        memory = max(cost.memory or 0 for cost in passes)
        peak = f"{memory / 1e9:.2f}" if memory else NOTHING
        decoded, decoding_costs = [], []
        for measure in ("screened_recall", "recall"):
            decoded += [each for each in probe.values(RecallValues, measure, name, longest) if each.step_seconds]
            decoding_costs += probe.costs(measure, name, longest)
        speed = cache = NOTHING
        if decoded:
            speed = timed(1 / median(each.step_seconds for each in decoded), decoding_costs)
            cache = f"{max(each.cache_bytes for each in decoded) / 1e6:,.0f}"
        harm = signed(probe.short_cost(name)) if name in probe.methods else NOTHING
        rows.append([name, settings, "yes" if entry.sees_all else "no", seconds, peak, speed, cache, harm])

    where = f", on {''.join(letters)}."
    if several_devices:
        legend = " ".join(f"{letter} is {device}." for device, letter in letters.items())
        where = f". The probe ran on several devices, so compare only figures with the same letter. {legend}"
    note = (
        f"One pass over {longest:,} tokens, and decoding after those{where} The peak includes the model. For decoding, "
        "truncate cuts the prompt once. On a CPU a pass may take lengthgen's kernels in place of the model's own."
    )
    header = ["method", "settings", "sees all", "seconds", "peak GB", "tokens per second", "cache MB"]
    return Table("Settings and costs", note, [*header, f"loss added at {probe.reference:,}"], rows, (0, 1))


def config_entries(probe: ProbeResult) -> Table:
    methods = probe.record.methods
    rows = [[name, json.dumps(method.rope_parameters)] for name, method in methods.items() if method.rope_parameters]
    note = (
        "transformers does these by itself. Pass the whole entry, since it replaces the model's own, or that of its "
        "global layers. `lengthgen export` does so for you."
    )
    return Table("Config entries", note, ["method", "rope_parameters"], rows, (0, 1))


def pass_keys(probe: ProbeResult) -> Iterator[Table]:
    def cell(keys: list[PassKeyAnswer]) -> str:
        return f"{sum(key.right for key in keys)} of {len(keys)} ({fmean(key.gain for key in keys):+.1f})"

    note = (
        "Answers that greedy decoding gets right. In brackets, the nats by which the needle raises the answer's "
        "log-probability over the same prompt without it. Near 0, the needle was not used."
    )
    header = ["method", "length", *(f"at {depth}% of the text" for depth in DEPTHS)]
    for task, title in PASS_KEY_TASKS.items():
        rows = []
        for name, length in product(probe.methods, probe.lengths_of("retrieval")):
            keys = [key for key in probe.pass_keys(name, length) if key.task == task]
            if keys:
                cells = [cell([key for key in keys if key.depth == depth]) for depth in DEPTHS]
                label = f"{count(length)} (control)" if length <= probe.trained else count(length)
                rows.append([name, label, *cells])
        yield Table(f"Retrieval: {title}", note, header, rows)


def diagnoses(probe: ProbeResult) -> Table:
    rows = [([name], length, found) for name in probe.methods for length, found in probe.diagnoses(name)]
    return diagnosis_table(["method"], rows)
