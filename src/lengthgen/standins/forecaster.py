"""Turns a model's readings of stand-ins into estimates, the length at which it breaks, and the causes."""

import math
from collections.abc import Callable, Sequence
from itertools import takewhile
from typing import Literal, NamedTuple

import numpy as np

from lengthgen.errors import InputError, OutOfRangeError
from lengthgen.standins.heads import AttentionProfile
from lengthgen.standins.layout import Cause
from lengthgen.stats import mean_interval, share_interval
from lengthgen.store.forecast_records import (
    BreakingPoint,
    Causes,
    CauseShares,
    Estimate,
    ForecastMetric,
    MethodForecast,
    Symptom,
)

_Case = Literal["likely", "best", "worst"]
_CAUSES: tuple[Cause, ...] = ("both", "gaps", "weights")


class StandInScores(NamedTuple):
    """What a model did on some stand-ins."""

    losses: np.ndarray
    """The mean loss on each one's targets."""
    found: Sequence[bool] = ()
    """Whether each hidden code was recalled."""


class Allowance(NamedTuple):
    """How far a real value may lie from a stand-in's, beside the error of sampling."""

    nats: float
    less: float
    """The share by which a real rise in loss may be smaller."""
    more: float
    """The share by which it may be larger."""
    recall: float = 0.0


class Effort(NamedTuple):
    """The work that one forecast takes."""

    examples: int
    """Stand-ins at each length that was asked for, at each doubling of the trained length, and for each cause."""
    few: int
    """Stand-ins at each length between two doublings."""
    steps: int
    """The most lengths between two doublings that the search for a break reads."""
    watched: int
    """Stand-ins on which the heads are watched."""


class Outcome(NamedTuple):
    """The estimates at one length, or why there are none."""

    estimates: list[Estimate]
    out_of_range: str | None = None
    least_recall: float = 0.0
    """The method fails here if it recalls less."""


class Forecaster:
    """Forecasts one model under one method. A subclass says how that model reads a stand-in."""

    trained: int
    shortest: int
    """The shortest length that has a forecast."""
    effort: Effort
    allowance: Allowance
    most_loss_change: float
    """A method fails where its loss has risen by more."""

    def read(
        self, length: int, count: int, cause: Cause = "both", profile: AttentionProfile | None = None
    ) -> StandInScores:
        """Read the first `count` stand-ins for a length. Each has the same text at every length."""
        raise NotImplementedError

    def read_baseline(self, count: int) -> StandInScores:
        """Read the same stand-ins for the trained length, against which every change is taken."""
        raise NotImplementedError

    def read_method_alone(self, length: int, count: int) -> StandInScores | None:
        """Read the same stand-ins with neither new distances nor more keys. None if the baseline has the method too."""
        return None

    def new_profile(self) -> AttentionProfile:
        raise NotImplementedError

    def baseline_profile(self, count: int) -> AttentionProfile:
        """Where the heads look on the baseline's stand-ins."""
        profile = self.new_profile()
        self.read(self.trained, count, profile=profile)
        return profile

    def least_recall(self, count: int) -> float:
        """The recall on `count` stand-ins under which a method fails."""
        return 0.0

    def most_stand_ins(self, lengths: Sequence[int]) -> int:
        """The most stand-ins that a forecast reads, beside those of `read_method_alone` and of finding a hard limit."""
        with_baseline = len({*lengths, *self._doublings(max(lengths))}) + 1
        effort = self.effort
        watched = 2 * effort.watched  # under both causes, and at the trained length
        return (with_baseline + len(_CAUSES)) * effort.examples + effort.steps * effort.few + watched

    def forecast(self, lengths: Sequence[int]) -> MethodForecast:
        """Estimate each metric at these lengths, find where up to the longest the method breaks, and say why."""
        asked = {length: self.outcome(length) for length in sorted(lengths)}
        known = self._search(asked) | asked
        outcomes = {length: known[length] for length in sorted(known) if length > self.trained}
        breaks = self._breaking_point(outcomes, {*asked, *self._doublings(max(asked))})
        thresholds: dict[ForecastMetric, float] = {"loss_change": self.most_loss_change}
        least_recall = self.least_recall(self.effort.examples)
        if least_recall:
            thresholds["recall"] = least_recall
        found = self.read_baseline(self.effort.examples).found
        return MethodForecast(
            trained=self.trained,
            estimates=[estimate for outcome in asked.values() for estimate in outcome.estimates],
            breaks=breaks,
            causes=self._explain(outcomes, breaks),
            out_of_range={length: outcome.out_of_range for length, outcome in asked.items() if outcome.out_of_range},
            thresholds=thresholds,
            baseline_recall=float(np.mean(found)) if found else None,
        )

    def outcome(self, length: int, count: int | None = None) -> Outcome:
        """Estimate each metric at one length, from `count` stand-ins or else from the usual number."""
        if length < self.shortest:
            raise InputError(f"a forecast starts at {self.shortest:,} tokens. Measure shorter inputs.", "lengths")
        count = count or self.effort.examples
        try:
            reading = self.read(length, count)
        except OutOfRangeError as error:
            return Outcome([], error.reason)
        changes = reading.losses - self.read_baseline(count).losses
        if not np.isfinite(changes).all():
            return Outcome([], "its loss is not finite")
        estimates = [self._loss_change(length, changes)]
        if reading.found:
            estimates.append(self._recall(length, reading.found))
        return Outcome(estimates, least_recall=self.least_recall(count))

    def _loss_change(self, length: int, changes: np.ndarray) -> Estimate:
        value, low, _ = mean_interval(changes.tolist())
        sampling = value - low if len(changes) > 1 else 0.0
        floor = 0.0 if length == self.trained else self.allowance.nats
        below = math.hypot(sampling, floor + self.allowance.less * abs(value))
        above = math.hypot(sampling, floor + self.allowance.more * abs(value))
        return Estimate(length, "loss_change", value, value - below, value + above)

    def _recall(self, length: int, found: Sequence[bool]) -> Estimate:
        value, low, high = share_interval(sum(found), len(found), "wilson")
        below = math.hypot(value - low, self.allowance.recall)
        above = math.hypot(high - value, self.allowance.recall)
        return Estimate(length, "recall", value, max(value - below, 0.0), min(value + above, 1.0))

    def _symptoms(self, outcome: Outcome, case: _Case = "likely") -> list[Symptom]:
        """What fails at a length, in the likely case, or at the "best" or the "worst" end of each interval."""
        if outcome.out_of_range:
            return ["out_of_range"]

        def fails(each: Estimate) -> bool:
            if each.metric == "loss_change":
                return {"likely": each.value, "best": each.low, "worst": each.high}[case] > self.most_loss_change
            return {"likely": each.value, "best": each.high, "worst": each.low}[case] < outcome.least_recall

        return [each.metric for each in outcome.estimates if fails(each)]

    def _doublings(self, longest: int) -> list[int]:
        """Twice the trained length, four times, and so on, and at last the longest."""
        doublings = math.ceil(math.log2(longest / self.trained))
        return [min(self.trained * 2**power, longest) for power in range(1, doublings + 1)]

    def _search(self, asked: dict[int, Outcome]) -> dict[int, Outcome]:
        """Double the length until the method clearly fails, and then narrow down its first failure.

        Of the lengths that were asked for, only the longest decides which are read.
        """
        outcomes = {}
        for length in self._doublings(max(asked)):
            outcomes[length] = asked.get(length) or self.outcome(length)
            if self._symptoms(outcomes[length], "best"):
                break
        self._bisect(outcomes, lambda outcome: outcome.out_of_range, steps=max(asked))  # down to one token
        self._bisect(outcomes, self._symptoms, self.effort.steps)
        return outcomes

    def _bisect(self, outcomes: dict[int, Outcome], failure: Callable[[Outcome], object], steps: int) -> None:
        """Add lengths that halve, on a log scale, the range in which a failure first shows."""
        for _ in range(steps):
            holds, fails = self._bracket(outcomes, failure)
            middle = round(math.sqrt(holds * (fails or holds)))
            if middle in (holds, fails):
                return
            outcomes[middle] = self.outcome(middle, self.effort.few)

    def _bracket(self, outcomes: dict[int, Outcome], failure: Callable[[Outcome], object]) -> tuple[int, int | None]:
        """The first length that fails, after the last before it that holds."""
        fails = min((length for length, outcome in outcomes.items() if failure(outcome)), default=None)
        holds = max((length for length in outcomes if length < (fails or math.inf)), default=self.trained)
        return holds, fails

    def _breaking_point(self, outcomes: dict[int, Outcome], planned: set[int]) -> BreakingPoint:
        holds, fails = self._bracket(outcomes, self._symptoms)
        sure = takewhile(lambda length: not self._symptoms(outcomes[length], "worst"), outcomes)
        low = max(sure, default=self.trained)
        high = self._clear_failure(outcomes, planned)
        if fails is None:
            return BreakingPoint(None, low, high, None)
        return BreakingPoint(math.ceil(math.sqrt(holds * fails)), low, high, self._symptoms(outcomes[fails])[0])

    def _clear_failure(self, outcomes: dict[int, Outcome], planned: set[int]) -> int | None:
        """The first length from which a method clearly fails up to the next that was `planned`.

        Among the many lengths that a search picks, one may seem clear by chance.
        """
        since = None
        for length, outcome in outcomes.items():
            if not self._symptoms(outcome, "best"):
                since = None
                continue
            since = since or length
            if length in planned:
                return since
        return None

    def _explain(self, outcomes: dict[int, Outcome], breaks: BreakingPoint) -> Causes | None:
        """Take the causes where a method clearly fails. Where it has only begun to, they are lost in the noise."""
        in_range = [length for length, outcome in outcomes.items() if not outcome.out_of_range]
        length = max((length for length in in_range if length <= (breaks.high or math.inf)), default=None)
        if length is None:
            return None
        shares = self._shares(length)
        if not shares:
            return None
        clear = [metric for metric in shares if metric in self._symptoms(outcomes[length], "best")]
        symptom = min(clear, key=lambda metric: metric != breaks.symptom, default=None)
        after = self.new_profile()
        self.read(length, self.effort.watched, "both", after)
        return Causes(length, shares, after.moved_from(self.baseline_profile(self.effort.watched)), symptom)

    def _shares(self, length: int) -> dict[ForecastMetric, CauseShares]:
        """The harm of each cause, on the stand-ins of the estimates. There is none if a loss is not finite."""
        count = self.effort.examples
        baseline = self.read_baseline(count)
        readings = [self.read(length, count, cause) for cause in _CAUSES]
        alone = self.read_method_alone(length, count)
        if alone is not None:
            readings.append(alone)
        changes = [float((reading.losses - baseline.losses).mean()) for reading in readings]
        if not np.isfinite(changes).all():
            return {}
        shares: dict[ForecastMetric, CauseShares] = {"loss_change": CauseShares(*changes)}
        if baseline.found:
            before = float(np.mean(baseline.found))
            shares["recall"] = CauseShares(*(before - float(np.mean(reading.found)) for reading in readings))
        return shares
