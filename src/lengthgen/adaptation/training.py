"""Trains the student, alone or in a group of processes, and can go on after a kill with the same result."""

import math
import time
from dataclasses import replace
from itertools import chain

from numpy.random import Generator

from lengthgen.adaptation.chats import Chat, hold_chats
from lengthgen.adaptation.lessons import MOST_TOKENS, LessonMix, LessonWriter
from lengthgen.adaptation.options import AdaptListener
from lengthgen.adaptation.outlook import TrainingOutlook
from lengthgen.adaptation.records import words_of
from lengthgen.adaptation.steering import head_size
from lengthgen.adaptation.student import Student
from lengthgen.adaptation.subject import Subject
from lengthgen.adaptation.teaching import Teacher
from lengthgen.adaptation.whitening import Covariances, LayerMoments
from lengthgen.adaptation.work_folder import WorkFolder
from lengthgen.pretrained.predictor import HFPredictor
from lengthgen.store.adaptation_records import AdaptationProgress, TrainingForecast, TrainingStage
from lengthgen.streams import Stream
from lengthgen.training.distributed import DistributedGroup

FORECASTS = 8
CURVATURE_LESSONS = 24
_WARM_UP = 10
_RATES = {"reaching": 1.0, "settling": 0.5}
MIXES = {"reaching": LessonMix(chats=0.15, plain=0.2), "settling": LessonMix(chats=0.35, plain=0.45)}
"""A model that has reached the length takes small steps, on more plain text and chats, to win back what it has lost."""
_PLAIN_CHECKS = 3
_SAVE_SECONDS = 60
_WORDS_FROM = 200_000
_USUAL_PREAMBLE = 64
"""The tokens that a chat template puts before the text. A longer system prompt makes the lessons longer."""
# What each stream of draws is for.
_STEPS, _CURVATURE, _CHATS, _CHECKS = range(4)


class AdaptationTrainer:
    """Each step takes `batch` lessons, which the processes share out."""

    def __init__(self, subject: Subject, batch: int, group: DistributedGroup) -> None:
        self.subject = subject
        self.batch = batch
        self.group = group
        self.student = Student(subject.model, subject.rank)
        source = HFPredictor(subject.check, subject.stock)
        self.teacher = Teacher(source, HFPredictor(self.student.check, subject.method))
        text = subject.texts.training
        words = words_of(subject.writer.tokenizer.decode(text[:_WORDS_FROM].tolist()))
        excess = max(len(subject.writer.frame.head) - _USUAL_PREAMBLE, 0)
        size = min(subject.trained, MOST_TOKENS + excess)
        trained = min(subject.trained, subject.length)
        self.lessons = LessonWriter(
            subject.writer,
            subject.plain_writer,
            text,
            words,
            chats=[],
            size=size,
            trained=trained,
            length=subject.length,
        )

    def _draws(self, purpose: int, *key: int) -> Generator:
        return Stream.LESSONS.generator(self.subject.options.seed, purpose, *key)

    def time_a_lesson(self) -> float:
        for _ in range(2):  # the first warms up
            started = time.perf_counter()
            loss = self.teacher.loss(self.lessons.recall(self._draws(_CHECKS)))
            loss.backward()
            loss.item()  # waits for a GPU
        self.student.check.model.zero_grad()
        return time.perf_counter() - started

    def train(self, work: WorkFolder, progress: AdaptationProgress, listener: AdaptListener) -> None:
        """Go on from `progress`, whose weights are in `work`, until the model is done."""
        clock = time.perf_counter() - progress.training_seconds
        listener.update("preparing", 0, None)
        self._set_up(work, progress)
        if progress.stage == "done":
            return
        outlook = self._outlook(listener) if self.group.is_main else None
        steps = self.subject.options.steps
        forecast_steps = {math.ceil(steps * number / FORECASTS) for number in range(1, FORECASTS + 1)}
        first = progress.step
        began = saved = time.perf_counter()
        while progress.stage != "done":
            self._step(progress.step, progress.stage)
            progress.step += 1
            if progress.step in forecast_steps:
                stage = self.group.broadcast(None if outlook is None else _check(outlook, progress, listener))
                progress.stage = stage if progress.step < steps else "done"
            now = time.perf_counter()
            progress.training_seconds = now - clock
            if self.group.is_main and (progress.stage == "done" or now - saved > _SAVE_SECONDS):
                work.save(progress, self.student.state())
                saved = time.perf_counter()
            left = (now - began) / (progress.step - first) * (steps - progress.step)
            listener.update(f"training: step {progress.step:,} of {steps:,}", progress.step / steps, left)

    def _chats(self) -> list[Chat]:
        subject = self.subject
        if not subject.writer.frame.is_chat:
            return []
        lessons = self.lessons
        rng = self._draws(_CHATS)
        return hold_chats(subject.model, subject.writer, subject.ends, lessons.text, lessons.words, lessons.size, rng)

    def _set_up(self, work: WorkFolder, progress: AdaptationProgress) -> None:
        if progress.stage != "done":
            self.lessons.chats = self.group.broadcast(self._chats() if self.group.is_main else None)
        if progress.step:
            self.student.begin(work.moments(self.student.layers, self.subject.device), self.subject.options.seed)
            self.student.restore(work.weights())
            return
        moments = self.find_moments()
        if self.group.is_main:
            work.save_moments(moments)
        self.student.begin(moments, self.subject.options.seed)

    def find_moments(self) -> dict[str, LayerMoments]:
        """What passes through each of the student's layers. Every process gets the same."""
        layers = self.student.layers
        heads = {layer: head_size(self.subject.model, name) for name, layer in layers.items()}
        covariances = Covariances(heads, CURVATURE_LESSONS)
        with covariances.gathering():
            for number in range(self.group.rank, CURVATURE_LESSONS, self.group.world_size):
                rng = self._draws(_CURVATURE, number)
                first, *_ = self.lessons.write(rng, MIXES["reaching"])
                self.teacher.curvature_loss(first, rng).backward()
        self.group.add_up(list(chain(*covariances.moments.values())))
        return {name: covariances.moments[layer] for name, layer in layers.items()}

    def _outlook(self, listener: AdaptListener) -> TrainingOutlook:
        held_out = replace(self.lessons, text=self.subject.texts.test)
        plain = [held_out.plain_text(self._draws(_CHECKS, number)) for number in range(_PLAIN_CHECKS)]
        outlook = TrainingOutlook(self.subject, self.teacher, plain)
        if outlook.refusal:
            listener.notice(f"{outlook.refusal}. So training takes all its steps")
        return outlook

    def _step(self, step: int, stage: TrainingStage) -> None:
        for number in range(self.group.rank, self.batch, self.group.world_size):
            lessons = self.lessons.write(self._draws(_STEPS, step, number), MIXES[stage])
            for lesson in lessons:
                (self.teacher.loss(lesson) / len(lessons)).backward()
        self.group.add_up(self.student.take_gradients())
        self.student.step(_RATES[stage] * min((step + 1) / _WARM_UP, 1 - step / self.subject.options.steps))


def _check(outlook: TrainingOutlook, progress: AdaptationProgress, listener: AdaptListener) -> TrainingStage:
    """Record a forecast, and return the stage that follows from it."""
    forecast = outlook.forecast(progress.step)
    progress.forecasts.append(forecast)
    listener.notice(_describe(forecast))
    return outlook.stage(forecast)


def _describe(forecast: TrainingForecast) -> str:
    text = f"step {forecast.step:,}: {forecast.short_change:.3f} nats from the source on short text"
    if forecast.loss_change is not None:
        text += f"; forecast at the target length: loss {forecast.loss_change:+.2f}"
    if forecast.recall is not None:
        text += f", recall {forecast.recall:.0%}"
    return text
