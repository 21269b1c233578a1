"""Scores and verdicts as tables and figures."""

from lengthgen.report import score_figures, score_tables
from lengthgen.report.kit import plots
from tests.support.results import made_up_method


def test_five_of_ten_with_every_seed_drawn(monkeypatch):
    result = made_up_method([(1, 1, 1)] * 5 + [(1, 0, 0)] * 5)
    assert score_tables.verdicts([result]).rows[0][2:] == [
        "10",
        "5 of 10 (0.24–0.76) to 40",
        "generalizes: 5, breaks: 5",
    ]
    monkeypatch.setattr(plots, "finish", lambda figure, *_: figure)
    lines = [tuple(line.get_ydata()) for line in score_figures.by_length([result], "exact_match").axes[0].lines]
    assert (lines.count((1, 1, 1)), lines.count((1, 0, 0)), lines.count((1, 0.5, 0.5))) == (5, 5, 1)
