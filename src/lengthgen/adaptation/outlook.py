"""Forecasts how a model in training would do on long inputs, and says when that is good enough."""

import numpy as np
import torch

from lengthgen.adaptation.lessons import Lesson
from lengthgen.adaptation.subject import Subject
from lengthgen.adaptation.teaching import Teacher
from lengthgen.attention.stand_ins import NoStandInError
from lengthgen.pretrained.self_check import SelfCheck
from lengthgen.probe.forecaster import USUAL_PASSAGES, StandInReader
from lengthgen.probe.quizzes.quiz import LEAST_SHORT_SCORE
from lengthgen.store.adaptation_records import TrainingForecast, TrainingStage

_ENOUGH_RECALL = 0.95
"""Training raises the recall on short inputs to about 100%, and the effective length is measured against that."""
_REACHED = 0.15
"""The loss change, in nats, within which a model that recalls has reached the length."""
_MOST_REACHING = 0.75
"""The share of the steps after which any model settles, or it would keep all that it has lost on short inputs."""
_DONE_LOSS_CHANGE = 0.05
_DONE_SHORT_CHANGE = 0.02


class TrainingOutlook:
    """Reads the stand-ins of `forecast`, which are made of held-out text and have wordings of their own."""

    def __init__(self, subject: Subject, teacher: Teacher, plain: list[Lesson]) -> None:
        """`plain` are lessons of held-out text without gaps."""
        self._subject = subject
        self._teacher = teacher
        self._plain = plain
        self.refusal: str | None = None
        """Why the model has no forecast."""
        try:
            self._baseline = self._reader(subject.check).read(subject.stock, subject.short, USUAL_PASSAGES)
        except NoStandInError as error:
            self.refusal = str(error)

    def _reader(self, check: SelfCheck) -> StandInReader:
        """A new reader, since one remembers what it has read."""
        subject = self._subject
        texts = [part[: subject.short] for part in np.array_split(subject.texts.test, USUAL_PASSAGES)]
        return StandInReader(check, subject.writer, subject.trained, texts)

    @torch.no_grad()
    def forecast(self, step: int) -> TrainingForecast:
        short_change = float(np.mean([float(self._teacher.loss(lesson)) for lesson in self._plain]))
        if self.refusal:
            return TrainingForecast(step, short_change, None, None)
        subject = self._subject
        found = self._reader(self._teacher.student.check).read(subject.method, subject.length, USUAL_PASSAGES)
        loss_change = float((found.losses - self._baseline.losses).mean())
        return TrainingForecast(step, short_change, loss_change, float(np.mean(found.found)) if found.found else None)

    def stage(self, forecast: TrainingForecast) -> TrainingStage:
        """What training should do next. A model that has no forecast reaches for the first half of its steps."""
        if forecast.loss_change is None:
            return "reaching" if forecast.step < self._subject.options.steps / 2 else "settling"
        has_reached = forecast.loss_change <= _REACHED
        if forecast.recall is not None and np.mean(self._baseline.found) >= LEAST_SHORT_SCORE:
            has_reached = has_reached and forecast.recall >= _ENOUGH_RECALL
        if not has_reached:
            return "reaching" if forecast.step < _MOST_REACHING * self._subject.options.steps else "settling"
        is_close = forecast.loss_change <= _DONE_LOSS_CHANGE and forecast.short_change <= _DONE_SHORT_CHANGE
        return "done" if is_close else "settling"
