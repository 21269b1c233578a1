"""The search for a break, on made-up models whose break is known."""

import math

import numpy as np
import pytest
import torch

from lengthgen.attention import Tile, Tokens
from lengthgen.errors import InputError, OutOfRangeError
from lengthgen.standins.forecaster import Allowance, Effort, Forecaster, StandInScores
from lengthgen.standins.heads import AttentionProfile
from lengthgen.store.forecast_records import BreakingPoint


class Known(Forecaster):
    trained = shortest = 100
    effort = Effort(8, 8, 12, 8)
    allowance = Allowance(0.0, 0.2, 0.2, 0.05)
    most_loss_change = 0.1

    def __init__(self, loss, recall=None):
        self.loss = loss
        self.recall = recall

    def read(self, length, count, cause="both", profile=None):
        share = {"both": 1, "gaps": 0.75, "weights": 0.125}[cause]
        found = [] if self.recall is None else [n < 200 * self.recall(length) for n in range(200)]
        return StandInScores(np.arange(count) + share * self.loss(length), found)

    def read_baseline(self, count):
        return self.read(100, count)

    def new_profile(self):
        return AttentionProfile(0, 1)

    def least_recall(self, count):
        return 0.85


@pytest.mark.parametrize("rate", [0.03, 0.1, 0.5])
def test_it_finds_where_a_rising_loss_passes_the_limit(rate):
    forecast = Known(lambda length: rate * math.log(length / 100)).forecast([400, 10_000])
    breaks = forecast.breaks
    assert breaks.length == pytest.approx(100 * math.exp(0.1 / rate), rel=0.01)
    assert breaks.low <= 100 * math.exp(0.1 / 1.2 / rate)
    assert breaks.high >= 100 * math.exp(0.1 / 0.8 / rate)
    assert [each.length for each in forecast.estimates] == [400, 10_000]
    shares = forecast.causes.shares["loss_change"]
    assert (shares.gaps, shares.weights) == pytest.approx((0.75 * shares.both, 0.125 * shares.both))


def test_an_interval_joins_the_error_of_sampling_with_the_allowance():
    known = Known(lambda length: (length > 100) * np.array([1.0, 3.0] * 4), lambda length: 0.5)
    known.allowance = Allowance(nats=0.1, less=0.2, more=0.6, recall=0.05)
    loss, recall = known.outcome(400).estimates
    student = 2.3646 / math.sqrt(7)
    wanted = 2, 2 - math.hypot(student, 0.5), 2 + math.hypot(student, 1.3)
    assert (loss.value, loss.low, loss.high) == pytest.approx(wanted, abs=1e-3)
    reach = math.hypot(0.0686, 0.05)  # Wilson's, for 100 of 200
    assert (recall.value, recall.low, recall.high) == pytest.approx((0.5, 0.5 - reach, 0.5 + reach), abs=1e-3)
    assert known.outcome(100).estimates[0].high == 0


def test_the_interval_of_a_break_and_its_causes_lie_where_the_verdict_is_clear():
    losses = {100: 0, 200: 0.05, 300: 0.09, 400: 0.11, 500: 0.2, 600: 0.3}
    known = Known(losses.get)
    known.effort = Effort(8, 8, 0, 8)
    forecast = known.forecast(list(losses))
    assert forecast.breaks == BreakingPoint(347, 200, 500, "loss_change")
    assert (forecast.causes.length, forecast.causes.symptom) == (500, "loss_change")
    unclear = known.forecast([200, 400]).causes
    assert (unclear.length, unclear.symptom) == (400, None)


def test_a_break_and_its_causes_do_not_depend_on_which_lengths_were_asked_for():
    known = Known(lambda length: 0.08 * math.log(length / 100))
    known.effort = Effort(8, 2, 3, 2)
    first, *others = (known.forecast(lengths) for lengths in ([200, 400, 12_800], [12_800], [10**6], [150, 5000]))
    assert first.breaks.high == 800  # the first doubling past 100 * exp(0.1 / 0.8 / 0.08)
    assert all((each.breaks, each.causes) == (first.breaks, first.causes) for each in others)


def test_a_length_of_the_search_that_is_clear_by_chance_proves_no_failure():
    noisy = 0.2 + np.array([-5, 5] * 4)
    forecast = Known(lambda length: 0.2 if length == 141 else noisy * (length > 120)).forecast([200])
    assert (forecast.breaks.length, forecast.breaks.high, forecast.causes.symptom) == (121, None, None)


def test_the_causes_agree_with_the_estimates():
    known = Known(None)
    known.effort = Effort(8, 2, 0, 2)
    known.read = lambda length, count, *_, **__: StandInScores(
        (length > 100) * (5 + np.arange(count)), [length == 100 or n < 2 for n in range(count)]
    )
    forecast = known.forecast([200])
    assert [each.value for each in forecast.estimates] == [8.5, 0.25]
    assert [shares.both for shares in forecast.causes.shares.values()] == [8.5, 0.75]
    assert (forecast.thresholds, forecast.baseline_recall) == ({"loss_change": 0.1, "recall": 0.85}, 1)


def test_it_knows_how_many_stand_ins_it_reads():
    known = Known(lambda length: float(length > 300))
    known.effort = Effort(8, 2, 3, 2)
    counts, read = [], known.read
    baseline = read(100, 8)
    known.read_baseline = lambda count: StandInScores(baseline.losses[:count])
    known.read = lambda length, count, *given, **named: counts.append(count) or read(length, count, *given, **named)
    known.forecast([300, 800])
    assert sum(counts) + 8 == known.most_stand_ins([300, 800])


def test_a_model_that_holds_has_no_break():
    breaks = Known(lambda length: 0).forecast([800]).breaks
    assert (breaks.length, breaks.low, breaks.high, breaks.symptom) == (None, 800, None, None)


def test_recall_can_break_before_the_loss():
    forecast = Known(lambda length: float(length > 600), lambda length: 0.25 if length > 300 else 1).forecast([800])
    assert (forecast.breaks.symptom, forecast.breaks.length) == ("recall", 301)
    assert forecast.causes.symptom == "recall"
    assert forecast.causes.shares["recall"].both == 0.75


def test_what_is_lost_inside_the_trained_length_is_no_methods_break():
    known = Known(lambda length: 0, lambda length: 0.5 if length == 50 else 1)
    known.shortest = 25
    forecast = known.forecast([50, 400])
    assert (forecast.breaks.length, forecast.estimates[1].value) == (None, 0.5)


def past_a_table(length):
    if length > 250:
        raise OutOfRangeError("past the table")
    return 0


@pytest.mark.parametrize("loss", [past_a_table, lambda length: math.nan if length > 250 else 0])
def test_a_length_that_the_model_cannot_take_has_a_reason_and_no_number(loss):
    known = Known(loss)
    known.effort = Effort(8, 2, 1, 2)
    forecast = known.forecast([200, 400])
    assert forecast.breaks == BreakingPoint(251, 250, 251, "out_of_range")
    assert ([each.length for each in forecast.estimates], list(forecast.out_of_range)) == ([200], [400])


def test_the_interval_of_an_unclear_break_ends_at_a_hard_limit():
    breaks = Known(lambda length: past_a_table(length) + 0.11 * (length > 150)).forecast([3000]).breaks
    assert breaks == BreakingPoint(151, 150, 251, "loss_change")


def test_a_length_below_the_shortest_is_refused():
    with pytest.raises(InputError, match="starts at 100 tokens"):
        Known(lambda length: 0).forecast([99, 400])


def test_only_the_attention_that_leaves_a_scored_querys_near_keys_has_moved():
    def profile(index, last_rows):
        tokens = Tokens(torch.tensor([index]), torch.tensor([index])[..., None], stretch=torch.tensor([[0, -1, 1, 1]]))
        weights = torch.rand(1, 2, 4, 4)
        weights[0, :, -1] = torch.tensor(last_rows)
        watched = AttentionProfile(1, near=2)
        watched.observers(range(index[-1], index[-1] + 1))[0](weights, weights, None, Tile(tokens, tokens))
        return watched

    before = profile([0, 1, 2, 3], [[0.5, 0, 0.5, 0], [0, 0.5, 0, 0.5]])
    after = profile([0, 40, 98, 99], [[0.25, 0.5, 0.25, 0], [0, 0.5, 0, 0.5]])
    assert after.moved_from(before) == [[0.5, 0.0]]
