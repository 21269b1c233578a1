"""A probe's CSV files."""

import math
from collections.abc import Iterator
from statistics import fmean
from typing import Any

from lengthgen.probe.quizzes.pass_keys import PASS_KEY_TASKS
from lengthgen.probe.quizzes.quiz import USER_TASK, task_scores
from lengthgen.probe.report.choice import Findings
from lengthgen.probe.report.results import ProbeResult
from lengthgen.report.kit.sheets import RESULT_COLUMNS, write_csv
from lengthgen.store.probe_folder import ProbeFolder
from lengthgen.store.probe_records import LossValues
from lengthgen.store.run_records import DiagnosisRecord

_Rows = Iterator[tuple[Any, ...]]


def write_sheets(findings: Findings, folder: ProbeFolder) -> None:
    probe = findings.probe
    write_csv(folder.results, RESULT_COLUMNS, list(_result_rows(findings)))
    columns = ["method", "measure", "length", "depth", "task", "question", "score", "output"]
    write_csv(folder.path / "answers.csv", columns, list(_answer_rows(probe)))
    columns = ["method", "length", "first", "last", "loss", "tokens"]
    write_csv(folder.path / "positions.csv", columns, list(_position_rows(probe)))
    columns = ["method", "length", "task", "trial", "depth", "right", "with_needle", "without_needle"]
    write_csv(folder.path / "retrieval.csv", columns, list(_pass_key_rows(probe)))


def _result_rows(findings: Findings) -> _Rows:
    """Yield rows with the columns of a study's results. A probe has no seeds, no run and no second length."""
    probe, recall = findings.probe, findings.recall
    lengths = sorted({*probe.lengths, probe.record.short or probe.longest})
    for name in probe.methods:
        for length in lengths:
            for metric, value, examples in _metrics(probe, name, length):
                yield name, None, None, None, length, None, metric, value, examples
    if recall is not None and probe.lengths_of("short"):
        for name in probe.methods:
            for end, found in zip(("", "_low", "_high"), recall.effective_length(name), strict=True):
                yield name, None, None, None, None, None, f"effective_length{end}", found or 0, len(recall.base)


def _metrics(probe: ProbeResult, name: str, length: int) -> Iterator[tuple[str, float, int | None]]:
    """Yield each metric of a method at one length, with its value and its number of examples."""
    if (name, length) in probe.out_of_range:
        yield "out_of_range", 1, None
    loss = probe.loss(name, length)
    if loss is not None:
        passages = probe.values(LossValues, "loss", name, length)
        size = max(sum(passage.bytes for passage in passages), 1)
        yield "loss", loss, len(passages)
        yield "perplexity", math.exp(loss) if loss < 700 else math.inf, len(passages)  # exp overflows near 710
        yield "bits_per_byte", loss * len(passages) * probe.record.targets / size / math.log(2), len(passages)
        gain = probe.gain(name, length)
        if length > probe.trained and gain is not None:
            yield "gain_over_truncation", gain.value, len(passages)
    key_losses = probe.key_losses(name, length)
    if key_losses:
        yield "key_token_loss", fmean(key_losses), len(key_losses)
    answers = probe.answers("recall", name, length)
    # A user's document alone has a length of its own, which may equal a tested one only by chance.
    answers += [answer for answer in probe.answers("short", name, length) if answer.task != USER_TASK]
    for task, score in task_scores(answers).items():
        yield task, score, sum(answer.task == task for answer in answers)
    for task in PASS_KEY_TASKS:
        keys = [key for key in probe.pass_keys(name, length) if key.task == task]
        if keys:
            yield task, fmean(key.right for key in keys), len(keys)
            yield f"{task}_gain", fmean(key.gain for key in keys), len(keys)
    for found in probe.values(DiagnosisRecord, "diagnosis", name, length):
        yield "receptive_field", found.fields["99"], found.examples
        yield "resolution", found.mean_resolution, 1


def _answer_rows(probe: ProbeResult) -> _Rows:
    for name in probe.methods:
        for measure in ("unaided", "short", "recall"):
            for place, answer in probe.placed_answers(measure, name):
                depth = place.depths[0] if place.depths else None
                yield name, measure, place.length, depth, answer.task, answer.label, answer.score, answer.output


def _position_rows(probe: ProbeResult) -> _Rows:
    for name in probe.methods:
        length, bins = probe.positions(name)
        for part in bins:
            yield name, length, part.first, part.last, part.loss, part.tokens


def _pass_key_rows(probe: ProbeResult) -> _Rows:
    for name in probe.methods:
        for length in probe.lengths_of("retrieval"):
            for key in probe.pass_keys(name, length):
                yield name, length, key.task, key.trial, key.depth, int(key.right), key.with_needle, key.without_needle
