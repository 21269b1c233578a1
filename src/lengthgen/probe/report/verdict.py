"""The sentences that a probe's report opens with."""

import math
from collections.abc import Iterator
from itertools import pairwise
from statistics import fmean

from lengthgen.probe.quizzes.quiz import USER_TASK, mean_scores
from lengthgen.probe.quizzes.tasks import TASKS
from lengthgen.probe.report.choice import KEPT, SHORT, USER_QUESTIONS, WORTH_EXTENDING, Recall
from lengthgen.probe.report.next_steps import serving
from lengthgen.probe.report.results import ProbeResult
from lengthgen.report.kit.tables import NOTHING
from lengthgen.stats import Interval, bounded_difference

_BE_BRIEF = "Ask for a short answer in the question."


def signed(interval: Interval | None) -> str:
    if interval is None:
        return NOTHING
    ends = "" if math.isnan(interval.low) else f" ({interval.low:+.3f} to {interval.high:+.3f})"
    return f"{interval.value:+.3f}{ends}"


def counted(number: int, noun: str) -> str:
    return f"1 {noun}" if number == 1 else f"{number:,} {noun}s"


def effective_length_text(recall: Recall, method: str) -> str:
    """An effective length with its interval. A + marks the longest length that was tested."""
    tested = list(recall.tested)

    def spell(length: int | None) -> str:
        if length is None:
            return f"under {tested[0]:,}"
        return f"{length:,}+" if length == tested[-1] else f"{length:,}"

    found = recall.effective_length(method)
    return f"{spell(found.value)} ({spell(found.low)} to {spell(found.high)})"


def _is_clear(interval: Interval | None) -> bool:
    return interval is not None and interval.low > 0


def sentences(probe: ProbeResult) -> Iterator[tuple[str, str]]:
    """Yield each sentence of the verdict with its heading."""
    chosen = probe.chosen
    if probe.record.precision_harm:
        yield "Precision", probe.record.precision_harm
    yield "Effective length", _effective_lengths(probe)
    finding = _finding_or_following(probe)
    if finding:
        yield "Finding or following", finding
    if probe.nothing_works:
        yield "Best method", _nothing_works(probe)
    if chosen is not None:
        yield "Best method", _best_method(probe, chosen)
        if chosen not in ("stock", "truncate"):
            yield "Cost on short inputs", _harm(probe, chosen)
        if chosen != "stock":
            yield "In a server", serving(probe, chosen)
    yield "Claimed context", _claimed_context(probe)
    if probe.lengths_of("loss"):
        yield "Stable", _stability(probe)
        yield "More context helps", _help_of_context(probe)
    elif not probe.nothing_works:
        yield "No choice of method", "It rests on the loss too, which was not measured."
    left_out = _left_out(probe)
    if left_out:
        yield "Left out", left_out
    cut = _cut_replies(probe)
    if cut:
        yield "Cut replies", cut


def _cut_replies(probe: ProbeResult) -> str:
    """Count the replies to the user's questions that scored nothing on long contexts and had not ended."""
    counts = []
    for name in probe.methods:
        users = [answer for answer in probe.answers("recall", name) if answer.task == USER_TASK]
        cut = sum(answer.cut for answer in users)
        if cut:
            counts.append(f"{name} {cut:,} of {len(users):,}")
    if not counts:
        return ""
    return f"These replies to your questions reached the limit of tokens, and count as wrong: {', '.join(counts)}."


def _effective_lengths(probe: ProbeResult) -> str:
    parts = ["Not known on your questions, since none is informative."] if probe.user_questions_tell_nothing else []
    if not probe.recalls:
        if parts:
            return parts[0]
        if probe.lengths_of("short") or probe.lengths_of("retrieval"):
            return "Not known: the model fails every task on short contexts too."
        return "Not known: it rests on recall, which was not measured."
    for recall in probe.recalls:
        questions = counted(len(recall.base), "question")
        parts.append(f"{effective_length_text(recall, 'stock')} tokens on {recall.about}, by {questions}.")
        others = [f"{name} {effective_length_text(recall, name)}" for name in probe.methods if name != "stock"]
        if others:
            parts.append(f"With {', '.join(others)}.")
    return " ".join(parts)


def _finding_or_following(probe: ProbeResult) -> str:
    """Say whether an instruct model that misses the keys cannot find them, or does not follow the question."""
    unclear = ""
    for length in reversed(probe.lengths_of("plain")):
        plain = mean_scores(probe.answers("plain", "stock", length), by="label")
        kind = "short" if length == probe.record.short else "recall"
        chat = mean_scores(probe.answers(kind, "stock", length), by="label")
        if not plain or not plain.keys() <= chat.keys():  # a task that fails when short is not asked again
            continue
        asked = fmean(chat[label] for label in plain)
        text = (
            f"At {length:,} tokens the stock model gives {asked:.0%} of the codes through its chat template, and "
            f"{fmean(plain.values()):.0%} when it completes their lines as plain text."
        )
        if _is_clear(bounded_difference([score - chat[label] for label, score in plain.items()])):
            return f"{text} So it finds more facts than its recall shows, and fails to follow the question."
        if asked < KEPT and not unclear:
            unclear = f"{text} So nothing shows that the question is the obstacle."
    return unclear


def _claimed_context(probe: ProbeResult) -> str:
    claimed = probe.record.claimed
    text = f"{claimed:,} tokens, by its config." if claimed else "Its config gives none."
    if claimed != probe.trained:
        text += f" The trained length was given as {probe.trained:,}."
    return text


def _left_out(probe: ProbeResult) -> str:
    """Name the tasks and count the questions that say nothing about length."""
    short = probe.answers("short", "stock")
    scores = mean_scores([answer for answer in short if answer.task != USER_TASK], by="task")
    failed = [f"{TASKS[task]} ({score:.0%})" for task, score in scores.items() if task not in probe.informative.tasks]
    parts = []
    if failed:
        parts.append(f"The model fails these at {probe.record.short:,} tokens already: {', '.join(failed)}.")
    users = [answer for answer in short if answer.task == USER_TASK]
    wrong = sum(answer.score == 0 and not answer.cut for answer in users)
    known = sum(answer.score > 0 and answer.label not in probe.informative.labels for answer in users)
    if wrong or known:
        parts.append(
            f"Of your {len(users):,} questions, it gets {wrong:,} wrong from the document alone, and {known:,} right "
            "without the document. answers.csv has what it wrote."
        )
    cut = sum(answer.cut for answer in users)
    if cut:
        parts.append(f"On {counted(cut, 'question')} of yours, the reply was cut at the limit of tokens. {_BE_BRIEF}")
    return " ".join(parts)


def _harm(probe: ProbeResult, chosen: str) -> str:
    recall = probe.recall
    cost = probe.short_cost(chosen)
    text = f"{chosen} changes the loss at {probe.reference:,} tokens by {signed(cost)} nats."
    if cost is not None and cost.value == 0:
        text = f"None: {chosen} leaves inputs of {probe.reference:,} tokens as they are."
    elif recall is not None:
        text += f" Its recall on short contexts is {recall.score(chosen, SHORT):.0%},"
        text += f" against {recall.score('stock', SHORT):.0%}."
    if probe.record.methods[chosen].follows_length:
        text += " That holds if each input's own length is passed as `length`, which an exported folder cannot do."
    return text


def _stability(probe: ProbeResult) -> str:
    stable = probe.stable_length("stock")
    if stable is None:
        return "At no tested length: the loss is not finite. Try --dtype fp32."
    past = min((length for length in [*probe.lengths, probe.reference] if length > stable), default=None)
    if past is None:
        return f"Up to {stable:,} tokens, the longest tested."
    before, after = probe.shared_losses(("stock", stable), ("stock", past))
    if not after:
        reason = probe.out_of_range["stock", past]
        return f"As far as it could be measured, which is {stable:,} tokens. It cannot take {past:,}: {reason}."
    return f"Up to {stable:,} tokens. At {past:,} the loss goes from {fmean(before):.2f} to {fmean(after):.2f}."


def _help_of_context(probe: ProbeResult) -> str:
    """Say how far context helps: to the last stable step in length that clearly beats every shorter length."""
    limit = probe.stable_length("stock") or 0
    stable = [length for length in probe.lengths_of("loss") if length <= limit]
    if len(stable) < 2:
        return "Not known: that takes two stable lengths. Add shorter ones."
    if len(probe.losses("stock", stable[0])) < 2:
        return "Not known: that takes two passages or more."
    for shorter, longer in reversed(list(pairwise(stable))):
        if all(probe.clearly_saves(("stock", longer), ("stock", length)) for length in stable if length < longer):
            saving = probe.saving(("stock", longer), ("stock", shorter))
            text = f"Up to {longer:,} tokens: the step from {shorter:,} gains {signed(saving)} nats."
            return text if longer == stable[-1] else f"{text} No later step shows a clear gain."
    return f"No step from {stable[0]:,} to {stable[-1]:,} tokens shows a clear gain on these documents."


def _nothing_works(probe: ProbeResult) -> str:
    recall = probe.recalls[0]
    questions = counted(len(recall.paired("stock", probe.longest)), "question")
    return (
        f"Nothing works at {probe.longest:,} tokens: every method that was measured in full scores 0 there on "
        f"{recall.about}, by {questions}."
    )


def _best_method(probe: ProbeResult, chosen: str) -> str:
    recall = probe.recall
    at_longest = probe.recall_at_longest
    if chosen == "stock":
        text = _no_extension(probe, at_longest)
    elif chosen == "truncate":
        measured = "No extension does better overall" if probe.extensions else "No extension was measured"
        text = f"Nothing beats truncation, which keeps the last {probe.trained:,} tokens. {measured}."
    else:
        text = _best_extension(probe, chosen, at_longest)
    if recall is None and probe.longest > probe.trained:
        text += " No question of recall was informative, so that rests on the loss alone."
    if recall is not None and probe.user_questions_tell_nothing:
        text += f" That rests on {recall.about}, and not on your questions."
    if at_longest is not None:
        text += _rival(probe, chosen, at_longest)
    return text


def _no_extension(probe: ProbeResult, recall: Recall | None) -> str:
    longest = probe.longest
    if not probe.falls_short("stock"):
        if recall is None or recall.effective_length("stock").value == longest:
            return f"No extension needed up to {longest:,} tokens, the longest tested."
        lowest = min(recall.lengths, key=lambda length: recall.score("stock", length))
        return (
            f"No clear need for an extension. The stock model recalls {recall.score('stock', lowest):.0%} at "
            f"{lowest:,} tokens, against {recall.score('stock', SHORT):.0%} on short contexts, but it takes more "
            f"{'questions' if recall.about == USER_QUESTIONS else '--trials'} to tell that from chance."
        )
    if probe.extensions:
        return f"No extension helps overall. The model falls short within {longest:,} tokens."
    inside = ", which is inside its trained length" if longest <= probe.trained else ""
    return f"None was measured. The model falls short within {longest:,} tokens{inside}."


def _best_extension(probe: ProbeResult, chosen: str, recall: Recall | None) -> str:
    longest = probe.longest
    gain = probe.gain(chosen, longest)
    change = f"it gains {signed(gain)} nats over truncation"
    if gain is not None and gain.value < 0:
        excess = probe.saving(("truncate", longest), (chosen, longest))
        change = f"its loss is {signed(excess)} nats above truncation's"
    text = f"{chosen}. At {longest:,} tokens {change}."
    lead = None
    if recall is not None:
        text += f" It recalls {recall.score(chosen, longest):.0%},"
        text += f" against {recall.score('stock', longest):.0%} for the stock model."
        baseline = "truncate" if ("truncate", longest) in recall.scores else "stock"
        lead = recall.lead(chosen, baseline, longest)
    if not probe.record.methods[chosen].sees_all:
        text += " It stays fluent, but forgets what has left its window."
    if not (probe.clearly_saves((chosen, longest), ("truncate", longest)) or _is_clear(lead)):
        text += " Neither on loss nor on recall is it clearly better than truncation."
    return text


def _rival(probe: ProbeResult, chosen: str, recall: Recall) -> str:
    """Name the method that clearly recalls more than the chosen one at the longest length, and say why it lost."""
    longest = probe.longest
    ahead = [name for name in probe.methods if _is_clear(recall.lead(name, chosen, longest))]
    if not ahead:
        return ""
    rival = max(ahead, key=lambda name: recall.score(name, longest))
    own, theirs = probe.standings[chosen], probe.standings[rival]
    reason = f"its mean over all lengths is {theirs.recall:.0%}, against {own.recall:.0%}"
    if theirs.cost > own.cost + WORTH_EXTENDING:
        reason = f"costs {theirs.cost - own.cost:.2f} nats more"
    scores = f"{recall.score(rival, longest):.0%} at {longest:,} tokens, against {recall.score(chosen, longest):.0%}"
    return f" {rival} recalls {scores}, but {reason}."
