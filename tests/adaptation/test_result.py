"""The verdict on an adapted model."""

import math

import pytest

from lengthgen.adaptation.page import scores_table
from lengthgen.adaptation.result import Adaptation
from lengthgen.store.adaptation_records import ContextScore
from tests.support.commands import ROOT

STORED = ROOT / "tests/stored/adapted-format-2"


def with_scores(short, long, harm=0.0, losses=(7.0, 3.1)):
    """`short` is how many of 16 codes both models find. `long` and `losses` are the source's and the adapted's."""
    result = Adaptation(STORED)
    record = result.record
    cells = [("source", record.short, 3.0, short), ("adapted", record.short, 3.0 + harm, short)]
    cells += zip(["source", "adapted"], [record.length] * 2, losses, long, strict=True)
    record.progress.scores = [
        ContextScore(model, length, context, loss, [1.0] * found + [0.0] * (16 - found))
        for model, length, loss, found in cells
        for context in range(2)
    ]
    return result


@pytest.mark.parametrize(
    ("scores", "better", "words"),
    [
        ((14, (0, 13)), True, "recalls 81%, against 0% for its source. Its loss"),
        ((14, (0, 8)), True, "well under the source's 88%"),
        ((14, (0, 0)), False, "does not recall clearly more"),
        ((14, (12, 13)), False, "does not recall clearly more"),
        ((14, (0, 16), 0.2), False, "risen by 0.20"),
        ((14, (0, 16), math.nan), False, "on short inputs"),
        ((14, (0, 16), 0, (3.0, 3.5)), False, "0.50 nats higher"),
        ((14, (0, 16), 0, (math.inf, 3.1)), True, "recalls 100%"),
        ((14, (0, 16), 0, (math.inf, math.nan)), False, "not finite"),
        ((3, (0, 0)), True, "Recall tells nothing"),
        ((7, (0, 16), 0, (3.15, 3.1)), True, "recalls 100%, against 0%"),
        ((7, (0, 16), 0, (3.0, 3.5)), False, "0.50 nats higher"),
        ((3, (0, 3), 0, (3.15, 3.1)), False, "not clearly lower"),
    ],
)
def test_the_verdict(scores, better, words):
    result = with_scores(*scores)
    assert (result.better, words in result.verdict) == (better, True), result.verdict


def test_a_loss_on_two_contexts_has_no_interval():
    assert scores_table(with_scores(14, (0, 16))).rows[3][3:] == ["+0.100", "100% (89% to 100%)", "32"]


def test_a_stored_record_gives_the_verdict_that_it_had():
    verdict = Adaptation(STORED).verdict
    assert "loss is +0.72 nats from the source's on short inputs, against +1.73 for the source" in verdict
