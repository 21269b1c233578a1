"""The sentences that a probe's report opens with, and the lines to paste."""

import json
import math
from collections.abc import Iterator
from itertools import pairwise
from statistics import fmean

from lengthgen.probe.results import ProbeResult
from lengthgen.probe.retrieval import DEPTHS
from lengthgen.report.kit.tables import NOTHING
from lengthgen.stats import Interval

STABLE_WITHIN = 0.1
"""Nats above the best loss at any shorter length."""


def signed(interval: Interval | None) -> str:
    if interval is None:
        return NOTHING
    ends = "" if math.isnan(interval.low) else f" ({interval.low:+.3f} to {interval.high:+.3f})"
    return f"{interval.value:+.3f}{ends}"


def _clear(interval: Interval | None) -> bool:
    return interval is not None and interval.low > 0


def stable_length(probe: ProbeResult, method: str) -> int | None:
    best, stable = math.inf, None
    for length in probe.lengths_of("loss"):
        loss = probe.loss(method, length)
        if loss is None or math.isinf(loss) or loss > best + STABLE_WITHIN:
            break
        best, stable = min(best, loss), length
    return stable


def sentences(probe: ProbeResult) -> Iterator[tuple[str, str]]:
    """Yield each sentence of the verdict with its heading."""
    claimed, longest = probe.record.claimed, probe.lengths[-1]
    text = f"{claimed:,} tokens, by its config." if claimed else "Its config gives none."
    yield (
        "Claimed context",
        text + f" The trained length was given as {probe.trained:,}." * (claimed != probe.trained),
    )
    if not probe.lengths_of("loss"):
        yield "No verdict", "It rests on the loss, which was not measured."
        return
    yield "Stable", _stability(probe)
    yield "More context helps", _help(probe)
    if longest <= probe.trained:
        yield "Best method", "None is needed: no length past the trained one was tested."
        return
    yield "Best method", _best(probe)
    if (chosen := probe.chosen) is not None:
        cost = probe.short_cost(chosen)
        text = f"{chosen} changes the loss at {probe.reference:,} tokens by {signed(cost)} nats."
        if cost is not None and cost.value == 0:
            text = f"None: {chosen} leaves inputs of {probe.reference:,} tokens as they are."
        if probe.record.methods[chosen].follows_length:
            text += " That holds if each input's own length is passed as `length`."
        yield "Cost on short inputs", text
    if recall := _recall(probe):
        yield "Far recall", recall


def _recall(probe: ProbeResult) -> str:
    """Say which methods find a far pass key, which the loss on ordinary text does not show."""
    longest, parts = probe.lengths[-1], []
    for name in probe.methods:
        found = [a for a in probe.answers(name, longest) if a.task == "passkey" and a.depth == DEPTHS[0]]
        if found:
            parts.append(
                f"{name} {sum(a.right for a in found)} of {len(found)} ({fmean(a.gain for a in found):+.1f} nats)"
            )
    return f"Pass keys found near the start of {longest:,} tokens: {', '.join(parts)}." if parts else ""


def _stability(probe: ProbeResult) -> str:
    if (stable := stable_length(probe, "stock")) is None:
        return "At no tested length: the loss is not finite. Try --dtype fp32."
    past = next((length for length in sorted({*probe.lengths, probe.reference}) if length > stable), None)
    if past is None:
        return f"Up to {stable:,} tokens, the longest tested."
    if (loss := probe.loss("stock", past)) is None:
        return f"Up to {stable:,} tokens. It cannot take {past:,}: {probe.out_of_range['stock', past]}."
    return f"Up to {stable:,} tokens. At {past:,} the loss goes from {probe.loss('stock', stable):.2f} to {loss:.2f}."


def _help(probe: ProbeResult) -> str:
    """Say how far context helps: to the last stable step in length whose gain has an interval above zero."""
    limit = stable_length(probe, "stock") or 0
    stable = [length for length in probe.lengths_of("loss") if length <= limit]
    if len(stable) < 2:
        return "Not known: that takes two stable lengths. Add shorter ones."
    if len(probe.losses("stock", stable[0])) < 2:
        return "Not known: that takes two passages or more."
    for shorter, longer in reversed(list(pairwise(stable))):
        if _clear(saving := probe.saving(("stock", longer), ("stock", shorter))):
            text = f"Up to {longer:,} tokens: the step from {shorter:,} gains {signed(saving)} nats."
            return text + " No later step shows a clear gain." * (longer < stable[-1])
    return f"No step from {stable[0]:,} to {stable[-1]:,} tokens shows a clear gain on these documents."


def _best(probe: ProbeResult) -> str:
    longest, chosen = probe.lengths[-1], probe.chosen
    leads = [name for name in probe.methods if name != chosen and _clear(probe.gain(name, longest))]
    others = [name for name in probe.methods if name not in ("stock", "truncate")]
    if chosen is None:
        text = "There was too little text to choose on other documents." if others else "No extension was measured."
    else:
        how = "chosen on other documents" if probe.lengths_of("screening") else "the only one asked for"
        text = f"{chosen}, {how}, gains {signed(probe.gain(chosen, longest))} nats over truncation at {longest:,}."
        if not probe.record.methods[chosen].sees_all:
            text += " It stays fluent, but its layers do not see tokens that have left their window."
        if _clear(probe.gain(chosen, longest)):
            return text
    if leads:
        return f"{text} Not chosen, but ahead of truncation here: {', '.join(leads)}. Confirm that on other text."
    if len(probe.losses("truncate", longest)) < 2:
        return f"{text} One passage gives no interval."
    return f"Nothing beats truncation. {text}"


def usage(probe: ProbeResult) -> str:
    """Write the Python that applies the chosen method, and truncation too if that is as good."""
    longest, chosen = probe.lengths[-1], probe.chosen
    if longest <= probe.trained or not probe.lengths_of("loss"):
        return ""
    names = [chosen] if chosen else []
    if chosen is None or not _clear(probe.gain(chosen, longest)):
        names.append("truncate")
    blocks = ["import lengthgen as lg", *(_extend(probe, name) for name in names)]
    entries = {name: probe.record.methods[name].rope_parameters for name in probe.methods}
    blocks += [
        f'# {name} without lengthgen, in config.json:\n# "rope_parameters": {json.dumps(entry)}'
        for name, entry in entries.items()
        if entry
    ]
    return "\n\n".join(blocks)


def _extend(probe: ProbeResult, name: str) -> str:
    options = {"length": probe.lengths[-1]} | probe.record.methods[name].settings
    if probe.trained != probe.record.claimed:
        options["train_length"] = probe.trained
    arguments = ", ".join(f"{key}={value!r}" for key, value in options.items())
    return f'with lg.extend(model, "{name}", {arguments}):\n    output = model.generate(**inputs)'
