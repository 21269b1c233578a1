"""Scores algorithmic tasks by exact match."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from lengthgen.errors import shorten
from lengthgen.evaluation.decoding import decode, read_answer
from lengthgen.evaluation.evaluator import BATCH_TOKENS, Evaluator
from lengthgen.evaluation.predictor import DecoderPredictor, Predictor
from lengthgen.store.run_records import LengthScores, Mistake
from lengthgen.streams import Stream
from lengthgen.tasks import Sequences, Size, Task

_MISTAKES = 2
_SHOWN = 40


class ExactMatchEvaluator(Evaluator):
    """Scores the share of examples whose whole response and EOS are right.

    It is teacher-forced, which for this metric equals greedy decoding.
    """

    metric = "exact_match"
    task: Task

    def identity(self) -> dict[str, Any]:
        budget = self.config.model_dump(include={"token_budget"}, exclude_defaults=True)
        return self.config.model_dump(include={"examples", "seed", "final_answer"}) | budget

    def examples_at(self, size: Size) -> int:
        return min(self.config.examples, max(self.config.token_budget // self.task.footprint(size).tokens, 1))

    def quick_score(self, model: Predictor, length: int) -> float:
        return float(np.mean([not wrong for *_, wrong in self._graded(model, Size(length), hard=False)]))

    def diagnosis_inputs(self, length: int, count: int) -> Sequences:
        sequences = self.task.test_batch(
            Stream.DIAGNOSED_EXAMPLES.generator(self.config.seed), count, Size(length), False
        )
        assert sequences is not None
        # EOS says little about the task, so the response's last token is examined.
        sequences.real[np.arange(count), sequences.real.sum(1) - 1] = False
        sequences.target &= sequences.real
        return sequences[:]

    def _score(self, model: Predictor, size: Size) -> LengthScores:
        cell = LengthScores(size.length, size.second)
        for metric, hard in (("exact_match", False), ("exact_match_hard", True)):
            right = answered = shown = count = 0
            for sequences, row, guess, wrong in self._graded(model, size, hard):
                count, right = count + 1, right + (not wrong)
                if wrong and shown < _MISTAKES:
                    cell.mistakes.append(self._describe(sequences[row : row + 1], guess, hard))
                    shown += 1
                if self.config.final_answer and not hard:
                    answered += not wrong or self._answers(model, sequences[row : row + 1])
            if count:
                cell.add(metric, right / count, count)
            if self.config.final_answer and not hard:
                cell.add("answer_match", answered / count, count)
        return cell

    def _graded(self, model: Predictor, size: Size, hard: bool) -> Iterator[tuple[Sequences, int, np.ndarray, bool]]:
        """Yield each test example as its batch, its row, the model's guesses and whether any is wrong."""
        key = [self.config.seed, size.length, size.second or 0, hard]
        data, ids = Stream.TEST_EXAMPLES.generator(*key), Stream.TEST_IDS.generator(*key)
        # Few at a time, so that a method with random IDs is scored over several draws.
        step = min(max(BATCH_TOKENS // (3 * self.task.cells(size)), 1), 50)
        count = self.examples_at(size)
        for done in range(0, count, step):
            sequences = self.task.test_batch(data, min(step, count - done), size, hard)
            if sequences is None:
                return
            guess = model.predict(sequences, ids).guess
            wrong = ((guess != sequences.tokens[:, 1:]) & sequences.target[:, 1:]).any(1)
            yield from ((sequences, row, guess[row], bool(wrong[row])) for row in range(len(sequences)))

    def _answers(self, model: Predictor, example: Sequences) -> bool:
        assert isinstance(model, DecoderPredictor)
        expected = read_answer(self.task, example.tokens[example.target])
        return read_answer(self.task, decode(model, example)) == expected

    def _describe(self, example: Sequences, guess: np.ndarray, hard: bool) -> Mistake:
        """Record a response up to its first wrong token. So far, teacher-forced guesses are what decoding writes."""
        target = example.target[0]
        expected, guessed = example.tokens[0, target], guess[: len(target) - 1][target[1:]]
        at = int((expected != guessed).argmax())
        start = max(at - _SHOWN, 0)

        def spell(tokens: np.ndarray) -> str:
            return "".join(self.task.spell(tokens))

        return Mistake(
            prompt=shorten(spell(example.tokens[0, ~target][1:]), 2 * _SHOWN + 4),
            agreed="…" * bool(start) + spell(expected[start:at]),
            expected=spell(expected[at : at + 1]),
            written=spell(guessed[at : at + 1]),
            place=at + 1,
            of=len(expected),
            hard=hard,
        )
