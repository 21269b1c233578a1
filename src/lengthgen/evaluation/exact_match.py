"""Scores algorithmic tasks by exact match."""

import hashlib
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import numpy as np

from lengthgen.errors import InputError, shorten, under
from lengthgen.evaluation.evaluator import EvalConfig, Evaluator, rows_per_batch
from lengthgen.evaluation.predictor import Attempt, DecoderPredictor, Predictor, Solver, decode_each, read_answer
from lengthgen.metrics import on_test
from lengthgen.stats import side_is_clear
from lengthgen.store.run_records import LengthScores, Mistake, PlaceCounts
from lengthgen.streams import Stream
from lengthgen.tasks import Sequences, Size, Task, join_tokens

_MISTAKES_PER_TEST = 2
_SHOWN_TOKENS = 40
_NO_GUESS = -1
_SHIFT_SAMPLE_TOKENS = 50_000
_MOST_PLACES = 100
_GROWTH = 4
_MOST_EXAMPLES = 3200
"""Where a test stops growing. At a threshold of 95%, it then tells scores that are about a point away."""


class WrongExample(NamedTuple):
    """A test example on which a model is wrong."""

    length: int
    test: str
    prompt: str
    expected: str
    predicted: str
    """The model's guess for each token, given the right ones before it."""
    first_wrong: int
    """Its place among the scored tokens, from 1."""
    wrong_tokens: int


class _Marked(NamedTuple):
    """A batch of test examples, with the loss, the guess and whether that is wrong, for each token after BOS."""

    sequences: Sequences
    loss: np.ndarray
    guess: np.ndarray
    wrong: np.ndarray


@dataclass
class _Tally:
    """Counts over the examples of one test."""

    examples: int = 0
    wrong_examples: int = 0
    tokens: int = 0
    answers: list[np.ndarray] = field(default_factory=list)
    """For each example, whether each token is wrong that counts towards token accuracy."""
    total_loss: float = 0.0
    longest: int = 0

    def add(self, wrong: np.ndarray, counted: np.ndarray, losses: np.ndarray) -> None:
        """Add one example, with marks on its wrong tokens and on the tokens that count towards token accuracy."""
        self.examples += 1
        self.wrong_examples += bool(wrong.any())
        self.tokens += len(losses)
        self.answers.append(wrong[counted])
        self.total_loss += float(losses.sum(dtype=np.float64))

    @property
    def exact_match(self) -> float:
        return (self.examples - self.wrong_examples) / self.examples

    @property
    def token_accuracy(self) -> float:
        return float((~np.concatenate(self.answers)).mean())

    def by_place(self) -> PlaceCounts:
        longest = max(map(len, self.answers))
        width = math.ceil(longest / _MOST_PLACES)
        counts = np.zeros((2, math.ceil(longest / width) * width), int)
        for answer in self.answers:
            counts[0, : len(answer)] += 1
            counts[1, : len(answer)] += answer
        tokens, wrong = counts.reshape(2, -1, width).sum(2).tolist()
        return PlaceCounts(width, tokens, wrong)

    @property
    def loss(self) -> float:
        return math.inf if math.isnan(self.total_loss) else self.total_loss / self.tokens


class ExactMatchEvaluator(Evaluator):
    """Scores the share of examples whose scored tokens are all right, and the share of tokens that are right.

    Scoring is teacher-forced, which for exact match equals greedy decoding. `answer_match` decodes every example.
    """

    metric = "exact_match"
    task: Task

    def __init__(self, task: Task, config: EvalConfig) -> None:
        super().__init__(task, config)
        shifts = task.shifted_tests if config.shifts is None else config.shifts
        self.shifts = {name: dict(changes) for name, changes in shifts.items()}
        self.shifted: dict[str, Task] = {}
        for name, changes in self.shifts.items():
            with under(f"shifts.{name}"):
                self.shifted[name] = _shifted_task(task, changes, asked_for=config.shifts is not None)

    @staticmethod
    def attempt(solver: Solver, task: Any, problem: str) -> Attempt:
        solver.require_room(task.least_posed_tokens(problem))  # first, since `pose` writes the example
        frame = task.pose(problem)
        answer = read_answer(task, solver.respond(frame))
        right = read_answer(task, frame.response())
        if answer == right:
            return Attempt(answer)
        return Attempt(answer, f"The model is wrong here: the right answer is {shorten(right)}.")

    def tasks(self) -> list[Task]:
        return [self.task, *self.shifted.values()]

    def identity(self) -> dict[str, Any]:
        keys = {"examples", "seed", "split", "token_budget", "final_answer", "scoring"}
        return self.config.model_dump(include=keys) | {"shifts": self.shifts, "clear_of": self._line}

    @property
    def _line(self) -> float | None:
        """The threshold, if scores must be clear of it. Validation gives no verdict, and 1 asks only for no mistake."""
        applies = self.config.draw_more and not self.validates and 0 < self.config.threshold < 1
        return self.config.threshold if applies else None

    def score(self, model: Predictor, size: Size) -> LengthScores:
        """Score one size, and again on more examples for as long as the side of the threshold is unclear."""
        scores = super().score(model, size)
        if self._line is None or scores.out_of_range:
            return scores
        examples = scores.examples[self.metric]
        right = round(scores.metrics[self.metric] * examples)
        scores.too_close = not side_is_clear(right, examples, self._line)
        # A larger test is not worth its time if the model gets nothing right, or if a certificate will decide.
        if not scores.too_close or not right or self.config.certify:
            return scores
        more = min(_GROWTH * self.config.examples, _MOST_EXAMPLES)
        larger = self._with_examples(more)
        return larger.score(model, size) if larger.examples_at(size) > self.examples_at(size) else scores

    def _with_examples(self, examples: int) -> Self:
        return type(self)(self.task, self.config.model_copy(update={"examples": examples}))

    def wrong_examples(self, model: Predictor, scores: LengthScores) -> Iterator[WrongExample]:
        """Take the tests behind some scores again, and yield every example that the model gets wrong."""
        if not scores.out_of_range:
            yield from self._wrong_examples(model, scores.length, scores.examples[self.metric])

    def _wrong_examples(self, model: Predictor, length: int, examples: int) -> Iterator[WrongExample]:
        tests = [("random", self.task, False), ("hard", self.task, True)]
        tests += [(name, task, False) for name, task in self.shifted.items()]
        evaluator = self._with_examples(examples)
        for name, task, hard in tests:
            for marked in evaluator._mark(model, task, Size(length), hard):
                for row in np.flatnonzero(marked.wrong.any(1)).tolist():
                    yield WrongExample(length, name, *_spelled(task, marked, row))

    def examples_at(self, size: Size) -> int:
        tokens = max(task.footprint(size).tokens for task in self.tasks())
        return min(self.config.examples, max(self.config.token_budget // tokens, 1))

    def score_and_loss(self, model: Predictor, length: int) -> tuple[float, float]:
        tally = self._grade(model, self.task, Size(length), LengthScores(length))
        return tally.exact_match, tally.loss

    def diagnosis_inputs(self, length: int, count: int) -> Sequences:
        rng = Stream.DIAGNOSED_EXAMPLES.generator(self.config.seed)
        sequences = self.task.test_batch(rng, count, Size(length), False)
        assert sequences is not None
        # EOS says little about the task, so the last scored token before it is examined.
        places = np.arange(sequences.real.shape[1])
        eos = sequences.real.sum(1, keepdims=True) - 1
        last = np.where(sequences.target & (places < eos), places, 0).max(1, keepdims=True)
        sequences.real &= places <= np.where(last > 0, last, eos - 1)
        sequences.target &= sequences.real
        return sequences[:]  # indexing trims the padding

    def _score(self, model: Predictor, size: Size) -> LengthScores:
        scores = LengthScores(size.length, size.second)
        usual = self._grade(model, self.task, size, scores)
        scores.add("exact_match", usual.exact_match, usual.examples)
        scores.add("token_accuracy", usual.token_accuracy, usual.examples)
        if size.second is None and not self.validates:
            scores.places = usual.by_place()
        if usual.longest < size.length:
            scores.longest = usual.longest
        if self.validates:
            scores.loss = usual.loss
        if self.config.final_answer:
            scores.add("answer_match", self._count_right_answers(model, size) / usual.examples, usual.examples)
        hard = self._grade(model, self.task, size, scores, hard=True)
        if hard.examples:
            scores.add("exact_match_hard", hard.exact_match, hard.examples)
        for name, task in self.shifted.items():
            shifted = self._grade(model, task, size, scores)
            scores.add(on_test("exact_match", name), shifted.exact_match, shifted.examples)
            scores.add(on_test("token_accuracy", name), shifted.token_accuracy, shifted.examples)
        return scores

    def _grade(self, model: Predictor, task: Task, size: Size, scores: LengthScores, hard: bool = False) -> _Tally:
        """Grade one test. Note in `scores` any output that is not finite, and a few mistakes on the unshifted task."""
        tally = _Tally()
        for sequences, loss, guess, wrong in self._mark(model, task, size, hard):
            tally.longest = max(tally.longest, task._longest_among(sequences, size))
            scores.not_finite |= _NO_GUESS in guess
            scored = sequences.target[:, 1:]
            counted = scored if self.config.scoring == 1 else _answer_tokens(sequences)
            has_mistake = np.asarray(wrong.any(1))
            for row in range(len(wrong)):
                tally.add(wrong[row], counted[row], loss[row, scored[row]])
                if has_mistake[row] and tally.wrong_examples <= _MISTAKES_PER_TEST and task is self.task:
                    scores.mistakes.append(self._mistake(sequences.tokens[row], scored[row], guess[row], hard))
        return tally

    def _mark(self, model: Predictor, task: Task, size: Size, hard: bool) -> Iterator[_Marked]:
        for sequences, id_rng in self._batches(task, size, hard):
            loss, guess = model.predict(sequences, id_rng)
            guess = np.where(np.isnan(loss), _NO_GUESS, guess)  # argmax would take a NaN for token 0, which is EOS
            yield _Marked(sequences, loss, guess, (guess != sequences.tokens[:, 1:]) & sequences.target[:, 1:])

    def _batches(self, task: Task, size: Size, hard: bool) -> Iterator[tuple[Sequences, np.random.Generator]]:
        """Yield each batch of test examples, with the generator of its random IDs."""
        key = [self.config.seed, size.length, size.second or 0, hard]
        example_rng = self.example_stream.generator(*key)
        id_rng = self.id_stream.generator(*key)
        batches = self._draw(task, example_rng, size, hard, rows_per_batch(3 * task.cells(size)))
        if hard and self.config.scoring > 1:
            batches = _without_repeats(task, batches)
        for sequences in batches:
            yield sequences, id_rng

    def _draw(self, task: Task, rng: np.random.Generator, size: Size, hard: bool, step: int) -> Iterator[Sequences]:
        """Yield the examples of one test, `step` at a time. A task may have no hard examples."""
        count = self.examples_at(size)
        for done in range(0, count, step):
            sequences = task.test_batch(rng, min(step, count - done), size, hard)
            if sequences is None:
                return
            yield sequences

    def _count_right_answers(self, model: Predictor, size: Size) -> int:
        """Decode every random example, and count the right final answers."""
        assert isinstance(model, DecoderPredictor)
        right = 0
        for frames, id_rng in self._batches(self.task, size, hard=False):
            for row, response in enumerate(decode_each(model, frames, id_rng)):
                right += read_answer(self.task, response) == read_answer(self.task, frames.response(row))
        return right

    def _mistake(self, tokens: np.ndarray, scored: np.ndarray, guess: np.ndarray, hard: bool) -> Mistake:
        """Record a response up to its first wrong token. Up to there, teacher forcing equals decoding."""
        tokens = tokens[1:]  # without BOS, each token lines up with its guess
        places = np.flatnonzero(scored)
        right = int((tokens[places] != guess[places]).argmax())
        wrong = places[right]
        start = max(wrong - _SHOWN_TOKENS, places[0])
        expected = join_tokens(self.task, tokens[wrong : wrong + 1])
        # Joined with the wrong token, so that any space before that token is kept.
        agreed = join_tokens(self.task, tokens[start : wrong + 1]).removesuffix(expected)
        return Mistake(
            prompt=shorten(join_tokens(self.task, tokens[: places[0]]), 2 * _SHOWN_TOKENS + 4),
            agreed=f"…{agreed}" if start > places[0] else agreed,
            expected=expected,
            written="NaN" if guess[wrong] == _NO_GUESS else join_tokens(self.task, guess[wrong : wrong + 1]),
            place=right + 1,
            of=len(places),
            hard=hard,
        )


def _spelled(task: Task, marked: _Marked, row: int) -> tuple[str, str, str, int, int]:
    """The fields of a `WrongExample`, from its prompt on. Where a token is not scored, the model is given it."""
    sequences = marked.sequences
    real = sequences.real[row, 1:]
    tokens = sequences.tokens[row, 1:][real]
    scored = sequences.target[row, 1:][real]
    guesses = np.where(scored, marked.guess[row][real], tokens)
    wrong = marked.wrong[row][real][scored]
    start = int(scored.argmax())
    predicted = "NaN" if _NO_GUESS in guesses else join_tokens(task, guesses[start:])
    prompt = join_tokens(task, tokens[:start])
    return prompt, join_tokens(task, tokens[start:]), predicted, int(wrong.argmax()) + 1, int(wrong.sum())


def _answer_tokens(sequences: Sequences) -> np.ndarray:
    """Mark the scored predictions apart from EOS. That of EOS stays only where the answer is empty."""
    scored = sequences.target[:, 1:]
    before_eos = np.arange(scored.shape[1]) < sequences.real.sum(1, keepdims=True) - 2
    answer = scored & before_eos
    return np.where(answer.any(1, keepdims=True), answer, scored)


def _without_repeats(task: Task, batches: Iterator[Sequences]) -> Iterator[Sequences]:
    """Leave out each problem that has come before. Hard problems are few, so one could be much of a score."""
    seen = set()
    for sequences in batches:
        fresh = []
        for row, tokens in enumerate(task._problem_tokens(sequences)):
            problem = hashlib.sha256(tokens[sequences.real[row]].tobytes()).digest()
            if problem not in seen:
                seen.add(problem)
                fresh.append(row)
        if fresh:
            yield sequences[np.array(fresh)]


def _shifted_task(task: Task, changes: Mapping[str, Any], asked_for: bool) -> Task:
    """Build the task with other options, or refuse the options if a model of `task` could not read the examples.

    A shift that the user has `asked_for` must also change the examples, or its scores would claim too much.
    """
    shifted = type(task)(type(task.config).read(task.config.model_dump() | dict(changes)))
    if shifted.names != task.names:
        raise InputError("this changes the task's symbols, so the model could not read these tests")
    shifted.least_tokens(Size(task.config.train_length))  # raises if the options allow no example of this size
    if asked_for and _same_examples(task, shifted):
        raise InputError("this changes no test example: its options have these values already, or are for training")
    return shifted


def _same_examples(task: Task, shifted: Task) -> bool:
    size = Size(task.config.train_length)
    count = min(max(_SHIFT_SAMPLE_TOKENS // task.cells(size), 1), 200)
    before = task.test_batch(np.random.default_rng(0), count, size, False)
    after = shifted.test_batch(np.random.default_rng(0), count, size, False)
    return all(map(np.array_equal, vars(before).values(), vars(after).values()))
