"""Turns a probe's answers into recall by length, and into the effective length."""

from statistics import fmean
from typing import NamedTuple

from lengthgen.probe.quizzes.quiz import USER_TASK, InformativeQuestions
from lengthgen.probe.report.results import ProbeResult
from lengthgen.stats import Interval, bounded_difference, last_passing
from lengthgen.store.probe_records import Answer

KEPT = 0.85
"""The share of the short score that the effective length keeps, as in NoLiMa (Modarressi et al., arXiv 2502.05167)."""
SHORT = 0
"""Stands for the length of a short context."""
USER_QUESTIONS = "your questions"


class EffectiveLength(NamedTuple):
    """A length with its 95% interval. None is below all lengths that were tested."""

    value: int | None
    low: int | None
    high: int | None


class Recall:
    """Each method's scores on one set of informative questions, by length. Short contexts are under `SHORT`."""

    def __init__(
        self, about: str, short: int | None, answers: dict[tuple[str, int], list[Answer]], labels: set[str]
    ) -> None:
        self.about = about
        self.short = short
        """The length of the short contexts, if all have the same."""
        self.scores: dict[tuple[str, int], dict[str, float]] = {}
        for key, own in answers.items():
            by_label: dict[str, list[float]] = {}
            for answer in own:
                if answer.label in labels:
                    by_label.setdefault(answer.label, []).append(answer.score)
            if by_label:  # a question that was asked at several depths counts once, with its mean
                self.scores[key] = {label: fmean(scores) for label, scores in by_label.items()}
        self.lengths = sorted({length for _, length in self.scores} - {SHORT})
        self.base = self.scores.get(("stock", SHORT), {})
        """The stock model's score on each question with a short context."""

    def tested(self) -> dict[int, int]:
        """Each tested length in tokens, with the length that its scores are under."""
        short = {self.short: SHORT} if self.short else {}
        return short | {length: length for length in self.lengths}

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
        """How much higher a method's score is than another's, paired by question."""
        theirs = self.paired(other, length)
        return bounded_difference([score - theirs[label] for label, score in self.paired(method, length).items()])

    def effective_length(self, method: str) -> EffectiveLength:
        """The longest length up to which the score is at least `KEPT` of the stock model's on short contexts."""
        margins = [self._margin(method, length) for length in self.tested().values()]
        lengths = list(self.tested())
        return EffectiveLength(
            value=last_passing(lengths, [margin.value >= -1e-9 for margin in margins]),  # shares can tie exactly
            low=last_passing(lengths, [margin.low >= 0 for margin in margins]),
            high=last_passing(lengths, [not margin.high < 0 for margin in margins]),  # an end that is NaN passes
        )

    def _margin(self, method: str, length: int) -> Interval:
        scores = self.paired(method, length)
        if length == SHORT and scores == self.base:  # these scores set the bar, so they pass however few they are
            return Interval(0, 0, 0)
        return bounded_difference([score - KEPT * self.base[label] for label, score in scores.items()])


def find_recalls(probe: ProbeResult, informative: InformativeQuestions) -> list[Recall]:
    """List the recall on each set of questions that is informative, the set that counts most first."""
    answers = {}
    for name in dict.fromkeys([*probe.methods, "truncate"]):
        answers[name, SHORT] = probe.answers("short", name)
        for length in probe.lengths_of("recall"):
            answers[name, length] = probe.answers("recall", name, length)
    users = {answer.label for answer in answers["stock", SHORT] if answer.task == USER_TASK}
    recalls = [
        Recall(USER_QUESTIONS, None, answers, informative.labels & users),
        Recall("the built-in tasks", probe.record.short, answers, informative.labels - users),
    ]
    # The pass keys count only if nothing else does, since they are so few.
    return [recall for recall in recalls if recall.base] or _pass_key_recall(probe)


def _pass_key_recall(probe: ProbeResult) -> list[Recall]:
    lengths = probe.lengths_of("retrieval")
    if not lengths or lengths[0] > probe.trained:  # no control inside the trained length
        return []
    answers = {}
    for name in probe.methods:
        for length in lengths:
            answers[name, SHORT if length == lengths[0] else length] = [
                Answer(key.task, f"{key.task}-{key.trial}-{key.depth}", float(key.right), "")
                for key in probe.pass_keys(name, length)
            ]
    labels = InformativeQuestions.find(answers["stock", SHORT], []).labels
    return [Recall("the pass keys", lengths[0], answers, labels)] if labels else []
