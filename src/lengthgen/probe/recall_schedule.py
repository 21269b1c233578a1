"""Lists the measurements of recall: the built-in tasks and the user's questions, at each length."""

import hashlib
from collections.abc import Callable, Iterator
from functools import partial
from statistics import median
from typing import Literal

import numpy as np

from lengthgen.errors import InputError
from lengthgen.pretrained.answering import ContextReader, Request
from lengthgen.pretrained.methods import ExtensionMethod
from lengthgen.probe import questions, tasks
from lengthgen.probe.plan import ProbePlan
from lengthgen.probe.quiz import OWN, PromptWriter, Question, Quiz
from lengthgen.probe.recall import Telling
from lengthgen.probe.schedule import PlannedMeasurement, ProbeSchedule, identity
from lengthgen.store.probe_records import Answer, Placement, RecallValues

_Measure = Literal["short", "unaided", "recall", "screened_recall"]
_SHORT = 1024
_SCORING = 2
"""The version of the rule that scores a user's questions. Answers that another has scored are asked for again."""
_SCREENING_TRIAL = 1000
"""No reported trial has this number."""
_TOKENS_A_STEP, _STEPS = 100, 5
"""For the estimate of time: a step of decoding costs as much as so many tokens of a pass, and an answer takes these."""


class RecallSchedule:
    """Writes the quizzes of a probe. Past the short length, it asks only the questions that can tell something."""

    def __init__(self, plan: ProbePlan, costs: ProbeSchedule) -> None:
        self.plan, self.costs = plan, costs
        self.writer, self.reader = PromptWriter(plan.scorer.tokenizer, plan.frame), ContextReader(plan.check, plan.ends)
        self.short, self.quizzes = self._fit_tasks() if "retrieval" in plan.options.measure else (0, [])
        self.documents = self._fit_documents()
        self._fillers = [
            questions.without_answers(self.writer, document, self._filler(number))
            for number, document in enumerate(self.documents)
        ]

    def controls(self) -> list[PlannedMeasurement]:
        """The stock model's answers on short contexts, and those to the user's questions without their documents."""
        unaided = [
            self._measurement("unaided", "stock", Quiz("", document.questions, lambda _: []), None, document.questions)
            for document in self.documents
        ]
        return [*self._short("stock"), *filter(None, unaided)]

    def screening(self, telling: Telling | None) -> list[PlannedMeasurement]:
        plan = self.plan
        if plan.options.methods is not None or not plan.screened or not self.quizzes:
            return []
        found = tasks.quizzes(self.writer, plan.screened[0].tokens.tolist(), self.short, _SCREENING_TRIAL, False)
        work = [
            self._measurement("screened_recall", name, quiz, plan.lengths[-1], asked)
            for quiz in found
            if (asked := [each for each in quiz.questions if telling is None or each.task in telling.tasks])
            for name in plan.candidates
        ]
        return [*filter(None, work)]

    def in_full(self, names: list[str], telling: Telling | None) -> list[PlannedMeasurement]:
        """Before the controls have been measured, `telling` is None and all questions count."""
        plan, work = self.plan, list[PlannedMeasurement | None]()
        depths = questions.DEPTHS[: 1 if plan.options.quick else None]
        placed = [
            quiz
            for document, filler in zip(self.documents, self._fillers, strict=True)
            for quiz in questions.placed(self.writer, document, filler, depths)
        ]
        for name in dict.fromkeys([*names, "truncate"]):
            work += self._short(name) if name != "stock" else []
            for quiz in [*self.quizzes, *placed]:
                asked = [each for each in quiz.questions if telling is None or each.label in telling.labels]
                lengths = [length for length in plan.lengths if length > self.short or quiz.depth is not None]
                work += [self._measurement("recall", name, quiz, length, asked) for length in lengths * bool(asked)]
        return [*filter(None, work)]

    def _short(self, name: str) -> Iterator[PlannedMeasurement]:
        work = [self._measurement("short", name, quiz, self.short, quiz.questions) for quiz in self.quizzes]
        for document in self.documents:
            alone = Quiz("", document.questions, partial(_always, self.writer.encode(document.text)))
            work.append(self._measurement("short", name, alone, None, document.questions))
        return filter(None, work)

    def _measurement(
        self, measure: _Measure, name: str, quiz: Quiz, length: int | None, asked: list[Question]
    ) -> PlannedMeasurement | None:
        """Without a `length`, the context has its own. None if it does not fit."""
        overhead = -self.writer.room(quiz.questions, 0)
        if (text := quiz.context((length or 0) - overhead)) is None:
            return None
        length = length or len(text) + overhead
        method = self.costs.in_effect(name, length)
        room = (method.kept() or (length,))[0] - overhead
        method = self.plan.methods["stock"] if method.kept() else method
        write = partial(self._context, quiz, length - overhead, max(room, 0))  # written again, so that none is held
        wording = [[self.writer.ending(each), self.writer.budget(each), each.label, each.references] for each in asked]
        settings = ["recall", *identity(method), hashlib.sha256(np.array(write(), "<i8").data).hexdigest(), wording]
        settings += [_SCORING] * (asked[0].task == OWN)
        read = min(len(text), room) + overhead
        passes = (0.6 if quiz.nested else 1) + len(asked) * _STEPS * _TOKENS_A_STEP / read
        place = Placement(measure, name, length, quiz.name, depths=[] if quiz.depth is None else [quiz.depth])
        run = partial(self._ask, method, write, asked, quiz.nested and length < self.plan.lengths[-1])
        return PlannedMeasurement(place, settings, passes * self.costs.flops(method, read, 0), run)

    def _context(self, quiz: Quiz, size: int, kept: int) -> list[int]:
        """Truncation cuts the start of the text. The template stays whole, and so do the question and its answer."""
        text = quiz.context(size) or []
        return self.plan.frame.head + text[max(len(text) - kept, 0) :]

    def _ask(
        self, method: ExtensionMethod, write: Callable[[], list[int]], asked: list[Question], keep: bool
    ) -> RecallValues:
        decode = self.writer.tokenizer.decode

        def is_done(question: Question, output: list[int]) -> bool:
            text = decode(output)  # a base model goes on with other text after its answer
            return question.is_answered(text) or (not self.plan.frame.is_chat and "\n" in text.lstrip())

        requests = [Request(self.writer.ending(one), self.writer.budget(one), partial(is_done, one)) for one in asked]
        replies = self.reader.ask(method, write(), requests, keep)
        texts = map(decode, replies.outputs)
        answers = [Answer(one.task, one.label, one.score(text), text) for one, text in zip(asked, texts, strict=True)]
        return RecallValues(answers, median(replies.step_seconds or [0.0]), replies.cache_bytes)

    def _filler(self, number: int) -> list[int]:
        return self.plan.passages[number % len(self.plan.passages)].tokens.tolist()

    def _fit_tasks(self) -> tuple[int, list[Quiz]]:
        """Take as the short length the first in which any task fits."""
        plan, everything = self.plan, not self.plan.options.quick
        inside = [length for length in plan.lengths if length <= plan.trained]
        for short in sorted({min(plan.lengths[0], plan.reference, _SHORT), *inside, plan.reference}):
            trials = range(plan.options.trials)
            found = [q for n in trials for q in tasks.quizzes(self.writer, self._filler(n), short, n, everything)]
            if found:
                missing = tasks.TASKS.keys() - {OWN, *(each.task for quiz in found for each in quiz.questions)}
                names = [
                    name
                    for task, name in tasks.TASKS.items()
                    if task in missing and (everything or task != "common_words")
                ]
                plan.notes += [f"no test of {', '.join(names)}: it does not fit in {short:,} tokens"] * bool(names)
                return short, found
        plan.notes.append(f"no task of recall fits in {plan.reference:,} tokens")
        return 0, []

    def _fit_documents(self) -> list[questions.Document]:
        plan, longest = self.plan, self.plan.lengths[-1]
        fitting, too_long, past_trained = list[questions.Document](), list[str](), list[str]()
        for document in plan.documents:
            quiz = next(questions.placed(self.writer, document, [], (50,)))
            fits = quiz.context(self.writer.room(document.questions, longest)) is not None
            fitting += [document] * fits
            too_long += [quiz.name] * (not fits)
            if fits and quiz.context(self.writer.room(document.questions, plan.trained)) is None:
                past_trained.append(quiz.name)
        if past_trained:
            plan.notes.append(
                f"the document of {_named(past_trained)} passes the trained length. A question counts only if the "
                "stock model can answer it from its document alone, so give the part that holds the answer"
            )
        if too_long:
            note = f"the document of {_named(too_long)} does not fit in {longest:,} tokens with its question and answer"
            if not fitting:
                raise InputError(f"{note}. Test longer lengths.", "questions")
            plan.notes.append(f"{note}, and is left out")
        return fitting


def _named(labels: list[str]) -> str:
    return ", ".join(labels[:5]) + f" and {len(labels) - 5:,} more" * (len(labels) > 5)


def _always(tokens: list[int], size: int) -> list[int]:
    return tokens
