"""The sentences that a probe's report opens with, and the lines to paste."""

import math
from collections.abc import Iterator
from itertools import pairwise

from lengthgen.pretrained.snippets import export_command, generation_code
from lengthgen.probe.choice import WORTH_EXTENDING, choose, standings_of
from lengthgen.probe.quiz import OWN
from lengthgen.probe.recall import SHORT, USERS, EffectiveLength, Recall, recalls, task_scores, telling_of
from lengthgen.probe.results import ProbeResult
from lengthgen.probe.tasks import TASKS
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


def length_text(found: EffectiveLength, recall: Recall) -> str:
    """An effective length with its interval. A + marks the longest that was tested."""
    tested = [*filter(None, [recall.short]), *recall.lengths]

    def spell(length: int | None) -> str:
        return f"under {tested[0]:,}" if length is None else f"{length:,}" + "+" * (length == tested[-1])

    return f"{spell(found.value)} ({spell(found.low)} to {spell(found.high)})"


def sentences(probe: ProbeResult) -> Iterator[tuple[str, str]]:
    """Yield each sentence of the verdict with its heading."""
    claimed, found = probe.record.claimed, recalls(probe)
    recall = next(iter(found), None)
    yield "Effective length", " ".join(_effective(probe, each) for each in found) or _unknown(probe)
    if (chosen := choose(probe)) is not None:
        yield "Best method", _best(probe, chosen, recall)
    if chosen not in (None, "stock", "truncate"):
        yield "Cost on short inputs", _harm(probe, str(chosen), recall)
    text = f"{claimed:,} tokens, by its config." if claimed else "Its config gives none."
    yield "Claimed context", text + f" The trained length was given as {probe.trained:,}." * (claimed != probe.trained)
    if chosen is None:
        yield "No choice of method", "It rests on the loss too, which was not measured."
    else:
        yield "Stable", _stability(probe)
        yield "More context helps", _help(probe)
    if silent := _telling_nothing(probe):
        yield "Telling nothing", silent


def _effective(probe: ProbeResult, recall: Recall) -> str:
    stock, *others = (f"{name} {length_text(recall.effective_length(name), recall)}" for name in probe.methods)
    return (
        f"{stock.removeprefix('stock ')} tokens on {recall.about}, by {len(recall.base):,} "
        f"question{'s' * (len(recall.base) > 1)}." + f" With {', '.join(others)}." * bool(others)
    )


def _unknown(probe: ProbeResult) -> str:
    if probe.lengths_of("short") or probe.lengths_of("retrieval"):
        return "Not known: the model fails every task on short contexts too."
    return "Not known: it rests on recall, which was not measured."


def _telling_nothing(probe: ProbeResult) -> str:
    telling, short = telling_of(probe), probe.replies("short", "stock")
    failed = [
        f"{TASKS[task]} ({score:.0%})"
        for task, score in task_scores(short).items()
        if task not in {*telling.tasks, OWN}
    ]
    parts = [f"The model fails these at {probe.record.short:,} tokens already: {', '.join(failed)}."] if failed else []
    own = [answer for answer in short if answer.task == OWN]
    wrong, known = sum(not a.score for a in own), sum(bool(a.score) and a.label not in telling.labels for a in own)
    if wrong or known:
        parts.append(
            f"Of your {len(own):,} questions, it gets {wrong:,} wrong from the document alone, and {known:,} right "
            "without the document. answers.csv has what it wrote."
        )
    return " ".join(parts)


def _harm(probe: ProbeResult, chosen: str, recall: Recall | None) -> str:
    cost = probe.short_cost(chosen)
    text = f"{chosen} changes the loss at {probe.reference:,} tokens by {signed(cost)} nats."
    if cost is not None and cost.value == 0:
        text = f"None: {chosen} leaves inputs of {probe.reference:,} tokens as they are."
    elif recall is not None:
        own, stock = (recall.score(name, SHORT) for name in (chosen, "stock"))
        text += f" Its recall on short contexts is {own:.0%}, against {stock:.0%}."
    if probe.record.methods[chosen].follows_length:
        text += " That holds if each input's own length is passed as `length`, which an exported folder cannot do."
    return text


def _stability(probe: ProbeResult) -> str:
    if (stable := stable_length(probe, "stock")) is None:
        return "At no tested length: the loss is not finite. Try --dtype fp32."
    past = next((length for length in sorted({*probe.lengths, probe.reference}) if length > stable), None)
    if past is None:
        return f"Up to {stable:,} tokens, the longest tested."
    if (loss := probe.loss("stock", past)) is None:
        reason = probe.out_of_range["stock", past]
        return f"As far as it could be measured, which is {stable:,} tokens. It cannot take {past:,}: {reason}."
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


def _best(probe: ProbeResult, chosen: str, recall: Recall | None) -> str:
    longest = probe.lengths[-1]
    at_longest = recall if recall is not None and longest in recall.lengths else None
    others = [name for name in probe.methods if name not in ("stock", "truncate")]
    caveat = " Recall told nothing, so that rests on the loss alone." * (recall is None and longest > probe.trained)
    caveat += _rival(probe, chosen, at_longest)
    if chosen == "stock":
        return _no_extension(probe, at_longest, bool(others)) + caveat
    if chosen == "truncate":
        measured = "No extension does better overall" if others else "No extension was measured"
        return f"Nothing beats truncation, which keeps the last {probe.trained:,} tokens. {measured}.{caveat}"
    gain, lead = probe.gain(chosen, longest), None
    change = f"it gains {signed(gain)} nats over truncation"
    if gain is not None and gain.value < 0:
        excess = probe.saving(("truncate", longest), (chosen, longest))
        change = f"its loss is {signed(excess)} nats above truncation's"
    text = f"{chosen}. At {longest:,} tokens {change}"
    if at_longest is not None:
        scores = (at_longest.score(name, longest) for name in (chosen, "stock"))
        text += ". It recalls {:.0%}, against {:.0%} for the stock model".format(*scores)
        lead = at_longest.lead(chosen, "truncate" if ("truncate", longest) in at_longest.scores else "stock", longest)
    text += "." if probe.record.methods[chosen].sees_all else ". It stays fluent, but forgets what has left its window."
    if not (_clear(gain) or _clear(lead)):
        text += " Neither on loss nor on recall is it clearly better than truncation."
    return text + caveat


def _rival(probe: ProbeResult, chosen: str, recall: Recall | None) -> str:
    """Name the method that clearly recalls more than the chosen one at the longest length, and why it lost."""
    longest = probe.lengths[-1]
    if recall is None or not (ahead := [name for name in probe.methods if _clear(recall.lead(name, chosen, longest))]):
        return ""
    rival, standings = max(ahead, key=lambda name: recall.score(name, longest)), standings_of(probe, recall)
    own, theirs = standings[chosen], standings[rival]
    reason = f"its mean over all lengths is {theirs.recall:.0%}, against {own.recall:.0%}"
    if theirs.cost > own.cost + WORTH_EXTENDING:
        reason = f"costs {theirs.cost - own.cost:.2f} nats more"
    scores = f"{recall.score(rival, longest):.0%} at {longest:,} tokens, against {recall.score(chosen, longest):.0%}"
    return f" {rival} recalls {scores}, but {reason}."


def _no_extension(probe: ProbeResult, recall: Recall | None, others_measured: bool) -> str:
    longest = probe.lengths[-1]
    found = EffectiveLength(longest, longest, longest) if recall is None else recall.effective_length("stock")
    if found.high == longest == stable_length(probe, "stock"):
        if recall is None or found.value == longest:
            return f"No extension needed up to {longest:,} tokens, the longest tested."
        lowest = min(recall.lengths, key=lambda length: recall.score("stock", length))
        return (
            f"No clear need for an extension. The stock model recalls {recall.score('stock', lowest):.0%} at "
            f"{lowest:,} tokens, against {recall.score('stock', SHORT):.0%} on short contexts, but it takes more "
            f"{'questions' if recall.about == USERS else '--trials'} to tell that from chance."
        )
    if not others_measured:
        return f"None was measured. The model falls short within {longest:,} tokens" + (
            ", which is inside its trained length." if longest <= probe.trained else "."
        )
    return f"No extension helps overall. The model falls short within {longest:,} tokens."


def usage(probe: ProbeResult) -> str:
    """Write the Python that applies the chosen method, and the command that exports it if there is one."""
    if (chosen := choose(probe)) in (None, "stock"):
        return ""
    record, method = probe.record, probe.record.methods[str(chosen)]
    options = {"length": probe.lengths[-1]} | method.settings
    options |= {"train_length": probe.trained} if probe.trained != record.claimed else {}
    blocks = [generation_code(str(chosen), options, follows_length=method.follows_length)]
    if "factor" in method.settings and not method.follows_length and record.model.isprintable():
        command = export_command(record.model, str(chosen), options)
        blocks.append(f"# Or write a folder that needs no lengthgen:\n# {command}")
    return "\n\n".join(blocks)
