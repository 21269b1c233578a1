"""Verdicts and tables, on results whose answers are known."""

import re
from pathlib import Path

import pytest

from lengthgen.report import figures, seed_tables, style, tables
from lengthgen.report.prediction import prediction
from lengthgen.report.results import MethodResult, RunResult
from lengthgen.store.folders import RunFolder
from lengthgen.store.records import LengthScores, RunScores, RunStatus

LENGTHS = (10, 20, 40)


def method(curves, metric="exact_match", name="m", seeds=None):
    """A run for each curve: its scores at LENGTHS, with None for out of range, or else its state."""
    entry = {
        "metric": metric,
        "unit": "digits",
        "setup": {"task": {"train_length": 10}, "data": {}},
        "settings": {"exam": {}},
        "sizes": [[length, None] for length in LENGTHS],
        "eval": {"threshold": 0.95, "tolerance": 0.1},
    }
    runs = []
    for n, curve in enumerate(curves):
        scores = RunScores({})
        for length, value in zip(LENGTHS, () if isinstance(curve, str) else curve, strict=False):
            cell = (
                LengthScores(length, out_of_range="too long")
                if value is None
                else LengthScores(length, metrics={metric: value}, baseline=20)
            )
            scores.cells[length, None] = cell
        status = RunStatus(curve if isinstance(curve, str) else "done")
        runs.append(RunResult(*(seeds[n] if seeds else (n, n)), RunFolder(Path("none")), status, scores))
    return MethodResult(name, entry, runs)


def test_five_of_ten_with_every_seed_drawn(monkeypatch):
    result = method([(1, 1, 1)] * 5 + [(1, 0, 0)] * 5)
    assert tables.verdicts([result]).rows[0][2:] == ["10", "5 of 10 (0.24–0.76) to 40", "generalizes: 5, breaks: 5"]
    monkeypatch.setattr(style, "finish", lambda figure, *_: figure)
    lines = [tuple(line.get_ydata()) for line in figures.by_length([result], "exact_match").axes[0].lines]
    assert (lines.count((1, 1, 1)), lines.count((1, 0, 0)), lines.count((1, 0.5, 0.5))) == (5, 5, 1)


def test_outcomes_are_kept_apart():
    result = method([(1, 1, 1), (1, 0.95, 1), (0.5, 1, 1), (1, 1, None), "diverged", "failed", "stopped"])
    outcomes = ["generalizes", "breaks", "never learned", "out of range", "diverged", "failed", "unfinished"]
    assert [result.outcome(run) for run in result.runs] == outcomes
    assert len(result.counted) == 5
    assert [result.generalizing(length) for length in LENGTHS] == [3, 2, 1]


def test_diverged_seeds_count_against_a_method():
    assert method([(1, 1, 1), "diverged", "diverged"]).generalizable_length is None
    assert method([(1, 1, 1), "failed", "failed"]).generalizable_length == 40


def test_perplexity_passes_within_the_tolerance_if_it_has_learned():
    result = method([(5, 5.4, 5.6), (5, 4, 4), (19.5, 19.5, 19.5)], "perplexity")
    assert [result.outcome(run) for run in result.runs] == ["breaks", "generalizes", "never learned"]
    assert result.generalizable_length == 20


def test_differences_pair_by_seed():
    a = method([(4, 4, 4), (8, 8, 8), (16, 16, 16)], "perplexity", "a")
    b = method([(32, 16, 16), (8, 4, 4), (99, 99, 99)], "perplexity", "b", [(2, 2), (0, 0), (5, 5)])
    assert seed_tables.differences([a, b]).rows == [["b ÷ a", "2", "2.00 (2.00 to 2.00)", *["1.00 (1.00 to 1.00)"] * 2]]


def test_three_agreeing_seeds_are_not_taken_for_certainty():
    cell = seed_tables.differences([method([(1, 0, 0)] * 3), method([(1, 1, 1)] * 3)]).rows[0][-1]
    mean, low, _ = map(float, re.findall(r"[-+][\d.]+", cell))
    assert low < 0 < mean == 100


def test_variance_and_extremes_on_a_grid():
    result = method([(1, 1, 0.2), (1, 1, 0.2), (1, 1, 0.9), (1, 1, 0.9)], seeds=[(0, 0), (0, 1), (1, 0), (1, 1)])
    assert seed_tables.variance([result]).rows == [["m", "40", "20.0%", "90.0%", "100%", "0%", "0%"]]
    assert [(row[1], row[-1]) for row in seed_tables.extremes([result]).rows] == [
        ("best", "90.0%"),
        ("median", "20.0%"),
        ("worst", "20.0%"),
    ]


@pytest.mark.parametrize(("value", "text"), [(0.9999, "99.9%"), (1, "100.0%"), (None, "–")])
def test_a_near_miss_is_not_rounded_to_perfect(value, text):
    assert tables.number(value, bounded=True) == text


def test_diagnostics_are_ranked_against_extrapolation():
    methods = [method([(5, 5, 5 + n**3)] * 2, "perplexity", f"m{n}") for n in range(5)]
    for n, result in enumerate(methods):
        for cell in (cell for run in result.runs for cell in run.scores.cells.values()):
            cell.diagnosis = {"fields": {"90": [1, 3, 2, 4, 5][n]}}
            cell.metrics |= {"receptive_field": cell.length * n + 1, "resolution": 1 / (1 + n * (cell.length > 10))}
    with style.drawing():
        table, _ = prediction(methods)
    assert table.header[1:] == ["10 runs", "5 methods"]
    assert [row[2] for row in table.rows] == ["+1.00", "+1.00", "+0.90", "–", "-1.00", "-1.00"]
    assert prediction(methods[:3]) == []
