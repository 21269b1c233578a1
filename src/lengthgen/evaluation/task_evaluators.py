"""Chooses a task's evaluator, and adapts exact match to a mixture, a file of pairs and a rule."""

from collections.abc import Iterator
from dataclasses import replace
from statistics import fmean

import numpy as np
from torch import Tensor

from lengthgen.errors import InputError, OutOfRangeError, shorten, under
from lengthgen.evaluation.evaluator import EvalConfig, Evaluator
from lengthgen.evaluation.exact_match import ExactMatchEvaluator, WrongExample
from lengthgen.evaluation.perplexity import PerplexityEvaluator
from lengthgen.evaluation.predictor import Attempt, Predictor, Solver, decode, read_answer
from lengthgen.metrics import METRICS, on_test
from lengthgen.store.run_records import LengthScores
from lengthgen.tasks import DataSource, Sequences, Size, Task
from lengthgen.tasks.mixture import Mixture
from lengthgen.tasks.pairs import Pairs
from lengthgen.tasks.rule_task import RuleTask
from lengthgen.tasks.text import Text

_LONGER_TESTS = 8
"""The most lengths past the training length that are tested by default."""
NO_LEAK = "no held-out prompt occurs in training"
_SCRAMBLE = 0x9E3779B97F4A7D  # spreads a small seed over the 56 bits of a prompt's hash


class MixtureEvaluator(ExactMatchEvaluator):
    """Scores each part as a task of its own. A plain metric is the mean over the judged parts."""

    task: Mixture

    def __init__(self, task: Mixture, config: EvalConfig) -> None:
        if config.shifts:
            raise InputError("a mixture has no shifted tests", "shifts")
        super().__init__(task, config)
        self.parts = {name: ExactMatchEvaluator(part, config) for name, part in task.parts.items()}

    def notes(self) -> list[str]:
        judged = self.task.judged
        shares = ", ".join(
            f"{share:.3g} {name} (up to {part.config.train_length:,})"
            for (name, part), share in zip(self.task.parts.items(), self.task.shares, strict=True)
        )
        whose = f"the mean of {' and '.join(judged)}" if len(judged) > 1 else f"that of {judged[0]}"
        return [f"the shares of training are {shares}. A score that names no part is {whose}"]

    def score_and_loss(self, model: Predictor, length: int) -> tuple[float, float]:
        results = [self.parts[name].score_and_loss(model, length) for name in self.task.judged]
        scores, losses = zip(*results, strict=True)
        return fmean(scores), fmean(losses)

    def wrong_examples(self, model: Predictor, scores: LengthScores) -> Iterator[WrongExample]:
        if scores.out_of_range:
            return
        for name, part in self.parts.items():
            for each in part._wrong_examples(model, scores.length, scores.examples[on_test(self.metric, name)]):
                yield each._replace(test=f"{name}: {each.test}")

    @staticmethod
    def attempt(solver: Solver, task: Mixture, problem: str) -> Attempt:
        return ExactMatchEvaluator.attempt(solver, *task.route(problem))

    def _score(self, model: Predictor, size: Size) -> LengthScores:
        by_part = {name: part._score(model, size) for name, part in self.parts.items()}
        judged = [by_part[name] for name in self.task.judged]
        whole = LengthScores(size.length, places=judged[0].places if len(judged) == 1 else None)
        for metric in METRICS:
            measured = [part for part in judged if metric in part.metrics]
            if measured:
                examples = sum(part.examples[metric] for part in measured)
                whole.add(metric, fmean(part.metrics[metric] for part in measured), examples)
        if self.validates:
            whole.loss = fmean(part.loss for part in judged if part.loss is not None)
        for name, part in by_part.items():
            for metric, value in part.metrics.items():
                whole.add(on_test(metric, name), value, part.examples[metric])
            whole.mistakes += [replace(mistake, prompt=f"{name}: {mistake.prompt}") for mistake in part.mistakes]
            whole.not_finite |= part.not_finite
        return whole


class PairsEvaluator(ExactMatchEvaluator):
    """Scores each held-out pair at most once."""

    task: Pairs

    def __init__(self, task: Pairs, config: EvalConfig) -> None:
        if config.shifts:
            raise InputError("a file of pairs cannot be shifted; task.test_path names other tests", "shifts")
        validates = config.split == "validation"
        if validates and not task.config.validation:
            raise InputError("set task.validation = true too, so that training leaves them out", "split")
        self.rows = task.split.validation if validates else task.split.test
        self.kind = "validation" if validates else "held-out"
        super().__init__(task, config.defaults(lengths=_spread_lengths(task)))
        with under("lengths"):
            self.pairs = {length: task.require_length(self.rows, length, self.kind) for length, _ in self.sizes()}

    def examples_at(self, size: Size) -> int:
        return min(super().examples_at(size), len(self.task.require_length(self.rows, size.length, self.kind)))

    def validation_lengths(self) -> list[int]:
        return [length for length in self.lengths if len(self.task.at_length(self.task.split.validation, length))]

    def notes(self) -> list[str]:
        train = self.task.split.train["length"]
        counts = ", ".join(f"{len(rows):,} at {length:,}" for length, rows in self.pairs.items())
        tested = np.concatenate([rows["length"] for rows in self.pairs.values()])
        others = self.rows["length"][~np.isin(self.rows["length"], tested)]
        if len(others):
            counts += f", and {len(others):,} at untested lengths from {others[0]:,} to {others[-1]:,}"
        sizes = (
            f"training has {len(train):,} pairs of length {train[0]:,} to {train[-1]:,}. The {self.kind} pairs number "
            f"{counts}; a test takes at most {self.config.examples:,}"
        )
        return [sizes] if self.validates or self.warnings() else [sizes, NO_LEAK]

    def warnings(self) -> list[str]:
        """Warn of test prompts that occur in training. All lengths count, since any may be tested later."""
        lengths = self.rows["length"]
        leaked = lengths[np.isin(self.rows["prompt"], self.task.split.train["prompt"])]
        if not len(leaked):
            return []
        longest_first = np.unique(leaked)[::-1]
        listed = ", ".join(
            f"{(leaked == length).sum():,} of {(lengths == length).sum():,} at {length:,}"
            for length in longest_first[:_LONGER_TESTS]
        )
        if len(longest_first) > _LONGER_TESTS:
            listed += " and more"
        return [f"some {self.kind} prompts occur in training, so a model can score by memory: {listed}"]

    def diagnosis_inputs(self, length: int, count: int) -> Sequences:
        return super().diagnosis_inputs(length, min(count, len(self.task.require_length(self.task.split.test, length))))

    def _draw(self, task: Task, rng: np.random.Generator, size: Size, hard: bool, step: int) -> Iterator[Sequences]:
        if hard:
            return iter(())
        rows = self.task.require_length(self.rows, size.length, self.kind)
        # The split holds out the lowest hashes, so methods with other splits get the same pairs as far as they can.
        order = (rows["prompt"] ^ (self.config.seed * _SCRAMBLE % 2**56)).argsort(kind="stable")
        rows = rows[order[: self.examples_at(size)]]
        return (self.task.examples_of(rows[start : start + step]) for start in range(0, len(rows), step))

    @staticmethod
    def attempt(solver: Solver, task: Pairs, problem: str) -> Attempt:
        """The right response is unknown, so a draft response supplies the IDs."""

        def ids_of(response: list[int]) -> Tensor:
            return solver.model.batch(task.frame(problem, response), np.random.default_rng(0)).ids

        room = task.answer_room(len(problem)) + 1
        solver.require_room(len(problem) + room)
        draft = [1] * room
        while True:  # a scheme may have too few IDs for all that room
            try:
                ids = ids_of(draft)
                break
            except OutOfRangeError:
                if not draft:
                    raise
                draft = draft[: len(draft) * 15 // 16]
        while True:  # where IDs follow the tokens, as Abacus's do, each round settles at least one more
            response = decode(solver.model, task.frame(problem, draft), solver.progress)
            draft = [*response[:-1].tolist(), *draft[len(response) - 1 :]]
            settled = ids_of(draft)
            if settled.equal(ids):
                return Attempt(read_answer(task, response))
            ids = settled


def _spread_lengths(task: Pairs) -> list[int]:
    """The training length, and some longer lengths up to the longest. Lengths with very few pairs are left out."""
    length = task.config.train_length
    width = task.config.bin_width
    ends = length - (length - task.split.test["length"]) // width * width
    longer, counts = np.unique(ends[ends > length], return_counts=True)
    longer = longer[counts >= min(counts.max(initial=0), 10)]
    picks = np.linspace(len(longer) - 1, 0, min(len(longer), _LONGER_TESTS)).round().astype(int)
    return [length, *longer[picks].tolist()]


class RuleEvaluator(ExactMatchEvaluator):
    """Scores each held-out pair at most once, against the user's answer and not the rule's."""

    task: RuleTask

    def __init__(self, task: RuleTask, config: EvalConfig) -> None:
        if config.shifts:
            raise InputError("a rule's pairs cannot be shifted", "shifts")
        if config.split == "validation":
            raise InputError(
                "a rule has no validation pairs, so it cannot be tuned. Its certificate takes their place."
            )
        super().__init__(task, config.defaults(lengths=list(task.tests)))
        with under("lengths"):
            for length in self.lengths:
                task.tests_at(length)

    def examples_at(self, size: Size) -> int:
        return min(super().examples_at(size), len(self.task.tests_at(size.length)))

    def notes(self) -> list[str]:
        return list(self.task.record["notes"])

    def notices(self) -> list[str]:
        return []  # `discover` has printed the notes with the rule

    def _draw(self, task: Task, rng: np.random.Generator, size: Size, hard: bool, step: int) -> Iterator[Sequences]:
        if hard:
            return iter(())
        known = self.task.tests_at(size.length)
        pairs = [known[at] for at in rng.permutation(len(known))[: self.examples_at(size)]]
        return (self.task.examples_of(pairs[start : start + step]) for start in range(0, len(pairs), step))

    @staticmethod
    def attempt(solver: Solver, task: RuleTask, problem: str) -> Attempt:
        solver.require_room(2 * len(problem))
        fields = task.rule.fields_of(problem)
        answer = read_answer(task, solver.respond(task.frame(fields)))
        remarks = []
        weakness = task.rule.why_guessed(fields, task.doubts)
        if weakness:
            remarks.append(f"This is a guess: the prompt has {weakness}.")
        wanted = task.rule.write(fields)
        ruled = task.answer(wanted.text)
        if wanted.ended and answer != ruled:
            remarks.append(f"The model departs from the found rule, which gives {shorten(ruled)}.")
        return Attempt(answer, " ".join(remarks))


def evaluator_for(task: DataSource) -> type[Evaluator]:
    """The evaluator class that scores this kind of task."""
    special = {Mixture: MixtureEvaluator, Pairs: PairsEvaluator, RuleTask: RuleEvaluator, Text: PerplexityEvaluator}
    return next((special[kind] for kind in special if isinstance(task, kind)), ExactMatchEvaluator)
