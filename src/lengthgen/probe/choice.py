"""Chooses a method by its loss, its recall and the harm that it does to short inputs."""

import math
from typing import NamedTuple

from lengthgen.probe.recall import Recall, recalls
from lengthgen.probe.results import ProbeResult

FLUENT_WITHIN = 0.25
"""Nats above the lowest cost. A method past that is out, whatever it recalls."""
RECALL_WITHIN = 0.05
"""A method is out if another's recall leads its own by more than this."""
WORTH_EXTENDING = 0.1
"""The nats that an extension must save if it recalls no more than the stock model."""


class Standing(NamedTuple):
    """What a method is judged by."""

    cost: float
    """Its loss at the longest length, plus what it adds to that of short inputs."""
    recall: float


def best(standings: dict[str, Standing]) -> str:
    """Of the fluent methods that recall most, the stock model or else the cheapest. The first wins a tie."""
    lowest = min(each.cost for each in standings.values())
    fluent = {name: each for name, each in standings.items() if each.cost <= lowest + FLUENT_WITHIN}
    enough = max(each.recall for each in fluent.values()) - RECALL_WITHIN - 1e-9  # shares of counts can tie exactly
    left = {name: round(each.cost, 5) for name, each in fluent.items() if each.recall >= enough}
    if "stock" in left and left["stock"] <= min(left.values()) + WORTH_EXTENDING:
        return "stock"
    return min(left, key=left.__getitem__)


def ranked(standings: dict[str, Standing]) -> list[str]:
    order: list[str] = []
    while left := {name: each for name, each in standings.items() if name not in order}:
        order.append(best(left))
    return order


def standings_of(probe: ProbeResult, recall: Recall | None) -> dict[str, Standing]:
    standings = {}
    for name in dict.fromkeys([*probe.methods, "truncate"] * bool(probe.lengths_of("loss"))):
        loss, harm = probe.loss(name, probe.lengths[-1]), probe.short_cost(name)
        cost = math.inf if loss is None else loss + max(harm.value if harm else 0, 0)
        standings[name] = Standing(cost, recall.overall(name) if recall else 0)
    return standings


def choose(probe: ProbeResult) -> str | None:
    """The method to use at the longest length. None if the loss was not measured."""
    found = recalls(probe)
    if not (standings := standings_of(probe, next(iter(found), None))):
        return None
    chosen = best(standings)
    if found and standings["stock"].cost <= standings[chosen].cost + WORTH_EXTENDING:
        # A few questions can favour any method by chance, so the lead must be clear in one of the sets.
        leads = (recall.lead(chosen, "stock", length) for recall in found for length in recall.lengths)
        return chosen if any(lead.low > 0 for lead in leads) else "stock"
    return chosen
