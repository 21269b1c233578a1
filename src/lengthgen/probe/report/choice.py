"""Chooses a method by its loss, its recall and the harm that it does to short inputs."""

import math
from typing import NamedTuple

from lengthgen.probe.quizzes.quiz import InformativeQuestions
from lengthgen.probe.report.recall import find_recalls
from lengthgen.probe.report.results import ProbeResult

FLUENT_WITHIN = 0.25
"""Nats above the lowest cost. A method past that is out, whatever it recalls."""
RECALL_WITHIN = 0.05
"""A method is out if another's recall leads its own by more than this."""
WORTH_EXTENDING = 0.1
"""The nats that an extension must save if it recalls no more than the stock model."""


class Standing(NamedTuple):
    """What a method is judged by."""

    cost: float
    """The loss at the longest length, plus what the method adds to the loss on short inputs."""
    recall: float


def best(standings: dict[str, Standing]) -> str:
    """Among the fluent methods that recall most, pick the stock model or else the cheapest. The first wins a tie."""
    lowest = min(each.cost for each in standings.values())
    fluent = {name: each for name, each in standings.items() if each.cost <= lowest + FLUENT_WITHIN}
    enough = max(each.recall for each in fluent.values()) - RECALL_WITHIN - 1e-9  # shares of counts can tie exactly
    left = {name: round(each.cost, 5) for name, each in fluent.items() if each.recall >= enough}
    if "stock" in left and left["stock"] <= min(left.values()) + WORTH_EXTENDING:
        return "stock"
    return min(left, key=left.__getitem__)


def ranked(standings: dict[str, Standing]) -> list[str]:
    left = dict(standings)
    order = []
    while left:
        order.append(best(left))
        del left[order[-1]]
    return order


class Findings:
    """What follows from a probe's results: the recalls, each method's standing, and the choice."""

    def __init__(self, probe: ProbeResult) -> None:
        self.probe = probe
        self.informative = InformativeQuestions.find(probe.answers("short", "stock"), probe.answers("unaided", "stock"))
        self.recalls = find_recalls(probe, self.informative)
        self.recall = self.recalls[0] if self.recalls else None
        """The recall that the choice rests on."""
        self.standings: dict[str, Standing] = {}
        self.chosen: str | None = None
        """The method to use at the longest length. None if the loss was not measured."""
        if probe.lengths_of("loss"):
            self.standings = {name: self._standing(name) for name in [*probe.methods, "truncate"]}
            self.chosen = self._choose()

    def _standing(self, name: str) -> Standing:
        loss = self.probe.loss(name, self.probe.longest)
        cost = math.inf if loss is None else loss
        harm = self.probe.short_cost(name)
        if harm is not None:
            cost += max(harm.value, 0)
        return Standing(cost, self.recall.overall(name) if self.recall else 0)

    def _choose(self) -> str:
        chosen = best(self.standings)
        if not self.recalls or self.standings["stock"].cost > self.standings[chosen].cost + WORTH_EXTENDING:
            return chosen
        # A few questions can favour any method by chance, so the lead must be clear in one of the sets.
        leads = (recall.lead(chosen, "stock", length) for recall in self.recalls for length in recall.lengths)
        return chosen if any(lead.low > 0 for lead in leads) else "stock"
