"""What every way of scoring offers a study."""

from typing import Any, ClassVar

from lengthgen.errors import InputError, OutOfRangeError
from lengthgen.evaluation.config import EvalConfig
from lengthgen.evaluation.predictor import Predictor
from lengthgen.store.run_records import LengthScores
from lengthgen.tasks import Sequences, Size

BATCH_TOKENS = 1 << 13
"""Tokens scored at once. It is fixed, because random IDs and examples are drawn batch by batch."""


class Evaluator:
    """One task's tests. The same examples go to every model."""

    metric: ClassVar[str]
    """The headline metric."""

    def __init__(self, task: Any, config: EvalConfig) -> None:
        self.task = task
        length = task.config.train_length
        config = config.defaults(lengths=[length, 2 * length, 4 * length])
        if config.second_lengths and not task.second_unit:
            raise InputError("this task has one length only", "second_lengths")
        assert config.lengths is not None
        self.lengths = sorted(set(config.lengths))
        self.config = config.model_copy(update={"lengths": self.lengths})

    def sizes(self) -> list[Size]:
        """What to score. The training length is always there, since every verdict rests on it."""
        lengths = sorted({*self.lengths, self.task.config.train_length})
        seconds = sorted(set(self.config.second_lengths or []))
        return [*map(Size, lengths), *(Size(length, second) for length in self.lengths for second in seconds)]

    def identity(self) -> dict[str, Any]:
        """The settings that fix the examples and what is measured on them."""
        raise NotImplementedError

    def examples_at(self, size: Size) -> int:
        return self.config.examples

    def score(self, model: Predictor, size: Size) -> LengthScores:
        try:
            return self._score(model, size)
        except OutOfRangeError as error:
            return LengthScores(size.length, size.second, out_of_range=error.reason)

    def quick_score(self, model: Predictor, length: int) -> float:
        """The headline metric alone, for tracking during training."""
        raise NotImplementedError

    def diagnosis_inputs(self, length: int, count: int) -> Sequences:
        """Test examples for diagnostics. Each ends with the token whose prediction is examined."""
        raise NotImplementedError

    def _score(self, model: Predictor, size: Size) -> LengthScores:
        raise NotImplementedError
