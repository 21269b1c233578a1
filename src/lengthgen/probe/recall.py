"""Turns a probe's answers into recall by length, and into the effective length."""

from collections.abc import Iterable
from statistics import fmean
from typing import NamedTuple

from lengthgen.probe.quiz import OWN
from lengthgen.probe.results import ProbeResult
from lengthgen.stats import Interval, bounded_difference, last_passing
from lengthgen.store.probe_records import Answer

KEPT = 0.85
"""The share of the short score that the effective length keeps, as in NoLiMa (Modarressi et al., arXiv 2502.05167)."""
LEAST_SHORT_SCORE = 0.5
SHORT = 0
"""Stands for the length of a short context."""
USERS = "your questions"


class Telling(NamedTuple):
    """The tasks and the questions whose scores say something about length."""

    tasks: set[str]
    labels: set[str]


def task_scores(answers: Iterable[Answer]) -> dict[str, float]:
    found: dict[str, list[float]] = {}
    for answer in answers:
        found.setdefault(answer.task, []).append(answer.score)
    return {task: fmean(scores) for task, scores in found.items()}


def find_telling(short: list[Answer], unaided: list[Answer]) -> Telling:
    """A task tells if the model does it on short contexts. A question of the user's must also need its document."""
    tasks = {task for task, score in task_scores(short).items() if score >= LEAST_SHORT_SCORE and task != OWN}
    known = {answer.label for answer in unaided if answer.score}
    kept = [a for a in short if a.task in tasks or (a.task == OWN and a.score and a.label not in known)]
    return Telling({answer.task for answer in kept}, {answer.label for answer in kept})


class EffectiveLength(NamedTuple):
    """A length with its 95% interval. None is below all that were tested."""

    value: int | None
    low: int | None
    high: int | None


class Recall(NamedTuple):
    """Each method's answers to one set of telling questions. Those on short contexts are under `SHORT`."""

    about: str
    short: int | None
    """The length of the short contexts, if all have the same."""
    scores: dict[tuple[str, int], dict[str, float]]
    lengths: list[int]

    @property
    def base(self) -> dict[str, float]:
        """The stock model's score on each question with a short context."""
        return self.scores["stock", SHORT]

    def paired(self, method: str, length: int) -> dict[str, float]:
        """The score on each question that fits in a length. A model that cannot take the length scores 0."""
        asked = {label for (_, at), scores in self.scores.items() if at == length for label in scores}
        return {label: self.scores.get((method, length), {}).get(label, 0.0) for label in sorted(asked)}

    def score(self, method: str, length: int) -> float:
        return fmean(self.paired(method, length).values())

    def overall(self, method: str) -> float:
        """The mean over all lengths, the short one included."""
        return fmean(self.score(method, length) for length in [SHORT, *self.lengths])

    def lead(self, method: str, other: str, length: int) -> Interval:
        theirs = self.paired(other, length)
        return bounded_difference([score - theirs[label] for label, score in self.paired(method, length).items()])

    def effective_length(self, method: str) -> EffectiveLength:
        """The longest length up to which the score is at least `KEPT` of the stock model's on short contexts."""
        tested = {self.short: SHORT} if self.short else {}
        margins = []
        for length in (tested := tested | {length: length for length in self.lengths}).values():
            found = bounded_difference(
                [s - KEPT * self.base[label] for label, s in self.paired(method, length).items()]
            )
            is_base = length == SHORT and self.paired(method, SHORT) == self.base
            margins.append(
                (True, True, True) if is_base else (found.value >= -1e-9, found.low >= 0, not found.high < 0)
            )
        return EffectiveLength(*(last_passing(list(tested), passed) for passed in zip(*margins, strict=True)))


def telling_of(probe: ProbeResult) -> Telling:
    return find_telling(probe.replies("short", "stock"), probe.replies("unaided", "stock"))


def recalls(probe: ProbeResult) -> list[Recall]:
    """Each set of questions that tells something, the one that counts most first.

    The pass keys count only if nothing else does, since they are so few.
    """
    telling, names, found = telling_of(probe), dict.fromkeys([*probe.methods, "truncate"]), []
    answers = {(name, SHORT): probe.replies("short", name) for name in names}
    answers |= {(name, n): probe.replies("recall", name, n) for name in names for n in probe.lengths_of("recall")}
    for about, tasks in ((USERS, {OWN}), ("the built-in tasks", telling.tasks - {OWN})):
        kept = {key: [a for a in own if a.task in tasks and a.label in telling.labels] for key, own in answers.items()}
        found += _recall(about, None if OWN in tasks else probe.record.short, kept)
    return found or _pass_keys(probe)


def _pass_keys(probe: ProbeResult) -> list[Recall]:
    control, *_ = lengths = probe.lengths_of("retrieval") or [probe.trained + 1]
    answers = {
        (name, SHORT if length == control else length): [
            Answer(a.task, f"{a.task}-{a.trial}-{a.depth}", float(a.right), "") for a in probe.answers(name, length)
        ]
        for name in probe.methods
        for length in lengths * (control <= probe.trained)
    }
    labels = find_telling(answers.get(("stock", SHORT), []), []).labels
    return _recall(
        "the pass keys", control, {key: [a for a in own if a.label in labels] for key, own in answers.items()}
    )


def _recall(about: str, short: int | None, answers: dict[tuple[str, int], list[Answer]]) -> list[Recall]:
    """A question that was asked at several depths counts once, with its mean."""
    scores: dict[tuple[str, int], dict[str, float]] = {}
    for key, own in answers.items():
        by_label: dict[str, list[float]] = {}
        for answer in own:
            by_label.setdefault(answer.label, []).append(answer.score)
        scores |= {key: {label: fmean(values) for label, values in by_label.items()}} if own else {}
    lengths = sorted({length for _, length in scores} - {SHORT})
    return [Recall(about, short, scores, lengths)] if ("stock", SHORT) in scores else []
