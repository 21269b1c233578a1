"""A finished probe's stored results, and the comparisons that the report makes."""

import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import compress
from pathlib import Path
from statistics import fmean
from typing import NamedTuple, TypeVar

from lengthgen.errors import InputError
from lengthgen.probe.quizzes.quiz import USER_TASK, InformativeQuestions
from lengthgen.probe.report.choice import (
    BUILT_IN_TASKS,
    PASS_KEYS,
    SHORT,
    USER_QUESTIONS,
    WORTH_EXTENDING,
    Recall,
    Standing,
    best,
)
from lengthgen.stats import Interval, mean_interval
from lengthgen.store.forecast_records import Estimate, ForecastMetric
from lengthgen.store.probe_folder import (
    Answer,
    Cost,
    ForecastValues,
    KeyTokens,
    LossValues,
    Measurement,
    OutOfRange,
    PassKeyValues,
    Placement,
    ProbeManifest,
    RecallValues,
)
from lengthgen.store.records import load_record
from lengthgen.store.run_records import DiagnosisRecord, PositionBin

T = TypeVar("T")
STABLE_WITHIN = 0.1
"""Nats above the best loss at any shorter length."""
LEAST_GAIN = 0.01
"""Nats. The loss wanders by less than this from one length to the next, even in a model that ignores its context."""


class PassKeyAnswer(NamedTuple):
    """The outcome of one question about a needle, as retrieval.csv has it."""

    task: str
    trial: int
    depth: int
    right: int
    """1 or 0."""
    with_needle: float
    without_needle: float
    """Log-probabilities of the answer."""

    @property
    def gain(self) -> float:
        return self.with_needle - self.without_needle


class ProbeResult:
    """A probe's measurements by measure, method and length, and what follows from them: the recalls and the choice."""

    def __init__(self, record: ProbeManifest, file: Path) -> None:
        if record.results is None:
            raise InputError(f"the probe in {file.parent} has not finished. Run its command again to go on.")
        self.record = record
        self.methods = record.shown
        self.extensions = [name for name in record.shown if name not in ("stock", "truncate")]
        self.lengths = record.lengths
        self.longest = record.lengths[-1]
        self.trained = record.trained
        self.reference = record.reference
        self.out_of_range: dict[tuple[str, int], str] = {}
        self._found: dict[tuple[str, str, int], list[tuple[Placement, Measurement]]] = {}
        for table in record.results:
            place = load_record(Placement, table, file)
            found = Measurement.load(table, file)
            if isinstance(found.values, OutOfRange):
                self.out_of_range[place.method, place.length] = found.values.out_of_range
            else:
                self._found.setdefault((place.measure, place.method, place.length), []).append((place, found))
        self.informative = InformativeQuestions.find(self.answers("short", "stock"), self.answers("unaided", "stock"))
        self.recalls = self._find_recalls()
        self.recall = self.recalls[0] if self.recalls else None
        """The recall that the choice rests on."""
        self.standings = {name: self._standing(name) for name in [*self.methods, "truncate"]}
        self.nothing_works = self._nothing_works()
        self.chosen = self._choose() if self.lengths_of("loss") and not self.nothing_works else None
        """The method to use at the longest length. None if nothing works there, or if the loss was not measured."""

    @property
    def user_questions_tell_nothing(self) -> bool:
        """Whether the user gave questions, and none of them is informative."""
        asked = any(answer.task == USER_TASK for answer in self.answers("short", "stock"))
        return asked and USER_TASK not in self.informative.tasks

    @property
    def recall_at_longest(self) -> Recall | None:
        """The recall that the choice rests on, if it was measured at the longest length."""
        return self.recall if self.recall is not None and self.longest in self.recall.lengths else None

    def falls_short(self, method: str) -> bool:
        """Whether a method's loss gives way within the longest length, or its recall clearly does."""
        recall = self.recall_at_longest
        if self.stable_length(method) != self.longest:
            return True
        return recall is not None and recall.effective_length(method).high != self.longest

    def placed(self, kind: type[T], measure: str, method: str, length: int | None = None) -> list[tuple[Placement, T]]:
        """What a measure found on each input, at one length or at all. `kind` is the class of the measure's values."""
        lengths = self.lengths_of(measure) if length is None else [length]
        found = [each for length in lengths for each in self._found.get((measure, method, length), [])]
        return [(place, each.values) for place, each in found if isinstance(each.values, kind)]

    def values(self, kind: type[T], measure: str, method: str, length: int | None = None) -> list[T]:
        return [values for _, values in self.placed(kind, measure, method, length)]

    def costs(self, measure: str, method: str, length: int) -> list[Cost]:
        return [each.cost for _, each in self._found.get((measure, method, length), [])]

    def devices(self) -> list[str]:
        """The devices that took the measurements. A probe that was resumed may have several."""
        return list(dict.fromkeys(each.cost.device for found in self._found.values() for _, each in found))

    def lengths_of(self, measure: str) -> list[int]:
        return sorted({length for kind, _, length in self._found if kind == measure})

    def diagnoses(self, method: str) -> list[tuple[int, DiagnosisRecord]]:
        """Each of a method's diagnoses with its length, the longest last."""
        return [(place.length, found) for place, found in self.placed(DiagnosisRecord, "diagnosis", method)]

    def losses(self, method: str, length: int, measure: str = "loss") -> list[float]:
        """The loss on each passage."""
        return [found.comparable_loss for found in self.values(LossValues, measure, method, length)]

    def loss(self, method: str, length: int, measure: str = "loss") -> float | None:
        losses = self.losses(method, length, measure)
        return fmean(losses) if losses else None

    def tested_for_loss(self, method: str) -> list[int]:
        """The lengths at which a method has a loss, or was found to be out of range."""
        lengths = self.lengths_of("loss")
        return [length for length in lengths if self.losses(method, length) or (method, length) in self.out_of_range]

    def is_cut_short(self, method: str, length: int) -> bool:
        """Whether a method collapsed on the first passages, and was not measured on the others."""
        return 0 < len(self.losses(method, length)) < len(self.losses("stock", self.reference))

    def forecasts(self) -> dict[str, dict[ForecastMetric, Estimate]]:
        """The estimates at the longest length of each extension that was screened by forecast."""
        by_method = {}
        for name in self.record.methods:
            for found in self.values(ForecastValues, "forecast", name):
                by_method[name] = {estimate.metric: estimate for estimate in found.estimates}
        return by_method

    def screened(self, method: str) -> Standing:
        """What the screening says of an extension, whether by forecast or on long inputs."""
        forecast = self.forecasts().get(method)
        if forecast is None:
            losses = self.losses(method, self.longest, "screening")  # none if the length is out of range
            scores = [answer.score for answer in self.answers("screened_recall", method)]
            return Standing(fmean(losses or [math.inf]), fmean(scores or [0]))
        values = {metric: estimate.value for metric, estimate in forecast.items()}
        recall_counts = self.record.short is not None  # as it does in the choice
        return Standing(values.get("loss_change", math.inf), values.get("recall", 0) if recall_counts else 0)

    def stable_length(self, method: str) -> int | None:
        """The longest length up to which the loss stays near its best."""
        lowest = math.inf
        stable = None
        for length in self.tested_for_loss(method):
            loss = self.loss(method, length)
            if loss is None or math.isinf(loss) or loss > lowest + STABLE_WITHIN:
                break
            lowest = min(lowest, loss)
            stable = length
        return stable

    def shared_losses(self, one: tuple[str, int], other: tuple[str, int]) -> tuple[list[float], list[float]]:
        """The losses of two methods, each at a length, on the passages that both have."""
        first, second = self.losses(*one), self.losses(*other)
        return first[: len(second)], second[: len(first)]

    def saving(self, new: tuple[str, int], old: tuple[str, int]) -> Interval | None:
        """How much lower the loss is under `new` than under `old`, paired by the passages that both have."""
        after, before = self.shared_losses(new, old)
        if not (after and all(map(math.isfinite, after + before))):
            return None
        saving = mean_interval([a - b for a, b in zip(before, after, strict=True)])
        if self.is_cut_short(*new) or self.is_cut_short(*old):
            # Measuring stopped because of these very losses, so they are no sample from which an interval follows.
            return Interval(saving.value, math.nan, math.nan)
        return saving

    def clearly_saves(self, new: tuple[str, int], old: tuple[str, int]) -> bool:
        """Whether the loss is lower under `new` than under `old` by more than noise."""
        saving = self.saving(new, old)
        if saving is None or not (saving.low > 0 and saving.value >= LEAST_GAIN):
            return False
        # A few passages can agree by chance, which leaves their interval no width. Their tokens show the noise.
        by_token = [a - b for a, b in zip(self._target_losses(*old), self._target_losses(*new), strict=False)]
        return not by_token or mean_interval(by_token).low > 0

    def _target_losses(self, method: str, length: int) -> list[float]:
        return [loss for found in self.values(LossValues, "loss", method, length) for loss in found.targets]

    def gain(self, method: str, length: int) -> Interval | None:
        """How much lower a method's loss is than truncation's."""
        return self.saving((method, length), ("truncate", length))

    def short_cost(self, method: str) -> Interval | None:
        """How much a method adds to the loss on inputs of the trained length."""
        return self.saving(("stock", self.reference), (method, self.reference))

    def positions(self, method: str) -> tuple[int, list[PositionBin]]:
        """The length of the input that has a loss by position, and its bins, averaged over passages."""
        for length in reversed(self.lengths_of("loss")):
            curves = [found.positions for found in self.values(LossValues, "loss", method, length) if found.positions]
            if curves and method != "truncate":  # where it has a curve, that is the stock model's
                return length, [
                    replace(same[0], loss=fmean(part.loss for part in same), tokens=sum(part.tokens for part in same))
                    for same in zip(*curves, strict=True)
                ]
        return 0, []

    def key_tokens(self) -> list[list[bool]]:
        """For each passage, which of its targets are key."""
        return [found.is_key for found in self.values(KeyTokens, "key_tokens", "stock")]

    def key_losses(self, method: str, length: int) -> list[float]:
        """The loss on each key token."""
        passages = zip(self.values(LossValues, "loss", method, length), self.key_tokens(), strict=False)
        return [loss for found, is_key in passages for loss in compress(found.targets, is_key)]

    def placed_answers(self, measure: str, method: str, length: int | None = None) -> list[tuple[Placement, Answer]]:
        """The decoded answers of one measure of recall, at one length or at all."""
        found = self.placed(RecallValues, measure, method, length)
        return [(place, answer) for place, values in found for answer in values.answers]

    def answers(self, measure: str, method: str, length: int | None = None) -> list[Answer]:
        return [answer for _, answer in self.placed_answers(measure, method, length)]

    def pass_keys(self, method: str, length: int) -> Iterator[PassKeyAnswer]:
        """Yield the answer to each question about a needle, beside the answer to its control."""
        asked = self.placed(PassKeyValues, "retrieval", method, length)
        controls = self.values(PassKeyValues, "control", method, length)
        for (place, found), control in zip(asked, controls, strict=True):
            right = map(int, found.right)
            for row in zip(place.depths, right, found.log_probability, control.log_probability, strict=True):
                yield PassKeyAnswer(place.task, place.trial or 0, *row)

    def _find_recalls(self) -> list[Recall]:
        """List the recall on each set of questions that is informative, the set that counts most first."""
        answers = {}
        for name in dict.fromkeys([*self.methods, "truncate"]):
            answers[name, SHORT] = self.answers("short", name)
            for length in self.lengths_of("recall"):
                answers[name, length] = self.answers("recall", name, length)
        users = {answer.label for answer in self.answers("short", "stock") if answer.task == USER_TASK}
        recalls = [
            Recall(USER_QUESTIONS, None, answers, self.informative.labels & users),
            Recall(BUILT_IN_TASKS, self.record.short, answers, self.informative.labels - users),
        ]
        # The pass keys count only if nothing else does, since they are so few.
        return [recall for recall in recalls if recall.base] or self._pass_key_recall()

    def _pass_key_recall(self) -> list[Recall]:
        lengths = self.lengths_of("retrieval")
        if not lengths or lengths[0] > self.trained:  # no control inside the trained length
            return []
        answers = {}
        for name in self.methods:
            for length in lengths:
                answers[name, SHORT if length == lengths[0] else length] = [
                    Answer(key.task, f"{key.task}-{key.trial}-{key.depth}", float(key.right), "")
                    for key in self.pass_keys(name, length)
                ]
        labels = InformativeQuestions.find(answers["stock", SHORT], []).labels
        return [Recall(PASS_KEYS, lengths[0], answers, labels)] if labels else []

    def _standing(self, name: str) -> Standing:
        cost = self._loss_at_longest(name)
        harm = self.short_cost(name)
        if harm is not None:
            cost += max(harm.value, 0)
        return Standing(cost, self.recall.overall(name) if self.recall else 0)

    def _loss_at_longest(self, name: str) -> float:
        """The mean over all passages. A method that was cut short is taken to rise on the others as on its own."""
        loss = self.loss(name, self.longest)
        if loss is None:
            return math.inf
        if not self.is_cut_short(name, self.longest):
            return loss
        _, on_its_passages = self.shared_losses((name, self.longest), ("stock", self.reference))
        return loss - fmean(on_its_passages) + fmean(self.losses("stock", self.reference))

    def _nothing_works(self) -> bool:
        """Whether extensions were measured, and no method gets any question right at the longest length."""
        recall = self.recall_at_longest
        if not self.extensions or recall is None:
            return False
        return not any(recall.score(name, self.longest) for name in self.standings)

    def _choose(self) -> str:
        chosen = best(self.standings)
        if not self.recalls or self.standings["stock"].cost > self.standings[chosen].cost + WORTH_EXTENDING:
            return chosen
        # A few questions can favour any method by chance, so the lead must be clear in one of the sets.
        leads = (recall.lead(chosen, "stock", length) for recall in self.recalls for length in recall.lengths)
        return chosen if any(lead.low > 0 for lead in leads) else "stock"
