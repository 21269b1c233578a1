"""Writes what people read of an adaptation: its tables, its report and its model card."""

import math
import re
from collections.abc import Iterator
from operator import itemgetter

from lengthgen.adaptation.result import EXAMINEES, REPORT, Adaptation
from lengthgen.pretrained.snippets import loading_code
from lengthgen.probe.report.verdict import signed
from lengthgen.report.kit import plots
from lengthgen.report.kit.page import Section, write_report
from lengthgen.report.kit.tables import NOTHING, Table, count, write_csv
from lengthgen.stats import Interval

_COLUMNS = ("model", "length", "metric", "value", "low", "high")
_FEWEST_FOR_INTERVAL = 3
"""On two contexts, the interval of a loss is too wide to tell anything."""
_CURVES = {
    "recall": "Forecast recall",
    "loss_change": "Forecast loss change, nats",
    "short_change": "KL on short text, nats",
}


def scores_table(result: Adaptation) -> Table:
    record = result.record
    table = Table(
        "Measured on real inputs",
        f"The text and the wording were not trained on. A change in loss is in nats per token, from the source at "
        f"{record.short:,} tokens, on the same last tokens. Brackets hold 95% intervals.",
        ["model", "length", "contexts", "change in loss", "recall", "codes"],
        rows=[],
    )
    for length in (record.short, record.length):
        for model in EXAMINEES:
            is_baseline = (model, length) == ("source", record.short)
            contexts = len(result.scores(model, length))
            loss = NOTHING if is_baseline else _nats(result.loss_change(model, length), contexts)
            codes = count(len(result.found(model, length)))
            recall = _share(result.recall(model, length))
            table.rows.append([model, count(length), count(contexts), loss, recall, codes])
    return table


def _nats(change: Interval, contexts: int) -> str:
    if math.isinf(change.value):
        return "fails"
    if contexts < _FEWEST_FOR_INTERVAL:
        change = Interval(change.value, math.nan, math.nan)
    return signed(change)


def _share(share: Interval | None) -> str:
    return NOTHING if share is None else f"{share.value:.0%} ({share.low:.0%} to {share.high:.0%})"


def _replies_table(result: Adaptation) -> Table:
    rows = [[each.request, each.source, each.adapted] for each in result.record.progress.replies]
    note = "The first tokens of each greedy reply. These requests were not trained on."
    return Table("Replies to short requests", note, ["request", "source", "adapted"], rows, words=(0, 1, 2))


def _settings_table(result: Adaptation) -> Table:
    record = result.record
    progress = record.progress
    rank = record.identity["lora"]
    rows = [
        ["Length", f"{record.length:,} tokens, from {record.trained:,}"],
        ["RoPE", ", ".join(f"{key} = {value}" for key, value in record.rope_parameters.items())],
        ["Trained", f"The attention's matrices, by LoRA of rank {rank}" if rank else "The attention's matrices"],
        ["Prompts", "Through the chat template, and plain" if record.chat else "Plain"],
        ["Steps", f"{progress.step:,} of {record.identity['steps']:,}, with a batch of {record.identity['batch']:,}"],
        ["Seed", str(record.identity["seed"])],
        ["Time", f"{progress.training_seconds / 60:,.1f} min to train and {progress.test_seconds / 60:,.1f} to test"],
        ["Device", record.device],
        ["Versions", ", ".join(f"{name} {version}" for name, version in record.versions.items())],
    ]
    return Table("How it was made", "", ["setting", "value"], rows, words=(0, 1))


def _training_figure(result: Adaptation) -> plots.RenderedFigure:
    forecasts = result.record.progress.forecasts
    curves = {key: title for key, title in _CURVES.items() if getattr(forecasts[0], key) is not None}
    figure, panels = plots.panels(list(curves.values()))
    for axes, key in zip(panels, curves, strict=True):
        curve = plots.Curve([each.step for each in forecasts], [getattr(each, key) for each in forecasts])
        plots.draw(axes, plots.Series("adapted", 0, [curve]))
        if key == "recall":
            plots.score_axis(axes, bounded=True)
        else:
            axes.axhline(0, color="grey", linewidth=0.6)
    plots.label(figure, "Step", "")
    caption = f"Forecasts for {result.record.length:,} tokens during training. They were not measured on long inputs."
    return plots.finish(figure, "training", caption)


def publish(result: Adaptation) -> None:
    """Write the report into its own subfolder, where no engine looks for weights."""

    def sections() -> Iterator[Section]:
        yield Section("Test", [scores_table(result), _replies_table(result)])
        yield Section("Training", [_training_figure(result), _settings_table(result)])

    record = result.record
    folder = result.folder / REPORT.parent
    write_csv(folder / "results.csv", _COLUMNS, map(itemgetter(*_COLUMNS), result.rows))
    name = _title(result)
    values = {"name": name, "verdict": result.verdict, "remarks": record.notices, "notes": []}
    write_report(result.report, folder / "tables", "adapt.html", sections(), name, **values)


def _title(result: Adaptation) -> str:
    return f"{result.record.source}, adapted to {result.record.length:,} tokens"


def card(result: Adaptation, loader: str) -> str:
    """The model card, in Markdown. `loader` is the class of transformers that loads the folder."""
    made = (
        "`lengthgen adapt` trained this model's attention on short inputs that stand in for long ones. Its "
        f"architecture is its source's, and its RoPE settings are below. [The report]({REPORT.as_posix()}) has more."
    )
    notices = [f"Note: {_plain(notice)}." for notice in result.record.notices]
    code = f"```python\n{loading_code('path/to/this/folder', loader, False)}\n```"
    tables = map(_markdown, (scores_table(result), _settings_table(result)))
    return "\n\n".join([f"# {_plain(_title(result))}", f"**{result.verdict}**", made, *notices, code, *tables])


def _markdown(table: Table) -> str:
    rows = [table.header, ["---"] * len(table.header), *([_plain(cell) for cell in row] for row in table.rows)]
    lines = "\n".join(f"| {' | '.join(row)} |" for row in rows)
    return f"## {table.title}\n\n{lines}\n\n{table.note}".rstrip()


def _plain(text: str) -> str:
    return re.sub(r"[\\`*_\[\]<>|&]", r"\\\g<0>", text)
