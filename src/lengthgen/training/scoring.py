"""Scores a model during training: to select its best weights (`train.select`), and for curves (`track_lengths`)."""

from typing import Any

from torch import Tensor

from lengthgen.errors import InputError
from lengthgen.evaluation import DecoderPredictor, EvalConfig, Evaluator, evaluator_for
from lengthgen.metrics import METRICS
from lengthgen.store.run_records import LogEntry
from lengthgen.tasks import DataSource
from lengthgen.training.config import TrainConfig

_COMPARISONS = 50


def selection_evaluator(task: DataSource, config: TrainConfig) -> Evaluator | None:
    """The evaluator for `train.select`, if that is set."""
    select = config.select
    if select is None:
        return None
    return _evaluator(task, "select", lengths=[select.length], examples=select.examples, split="validation")


def tracking_evaluator(task: DataSource, config: TrainConfig) -> Evaluator | None:
    """The evaluator for `train.track_lengths`, if there are any."""
    if config.track_lengths is None:
        return None
    return _evaluator(task, "track_lengths", lengths=config.track_lengths, examples=config.track_examples)


def _evaluator(task: DataSource, key: str, **options: Any) -> Evaluator:
    try:
        return evaluator_for(task)(task, EvalConfig(**options))
    except InputError as error:
        raise InputError(error.reason, key) from None  # the error names a key of [eval], which the user never wrote


class Selection:
    """Compares a model with its best earlier weights now and then. `best` holds those, and is empty at first."""

    def __init__(self, task: DataSource, config: TrainConfig, best: dict[str, Tensor]) -> None:
        self.config = config
        self.best = best
        self.evaluator = selection_evaluator(task, config)

    def is_due(self, step: int) -> bool:
        if self.config.select is None:
            return False
        every = self.config.select.every or max(self.config.steps // _COMPARISONS, 1)
        return step == self.config.steps or step % every == 0

    def compare(self, model: DecoderPredictor, entry: LogEntry, log: list[LogEntry]) -> None:
        """Measure the model into `entry`, and keep its weights unless an entry of the `log` was better."""
        assert self.evaluator is not None
        entry.validation = self.evaluator.score_and_loss(model, self.evaluator.lengths[0])
        if all(self._rank(entry) <= self._rank(earlier) for earlier in log if earlier.kept):
            entry.kept = True
            self.best = {name: value.detach().cpu().clone() for name, value in model.decoder.state_dict().items()}

    def _rank(self, entry: LogEntry) -> tuple[float, float]:
        """The key by which entries are compared. Lower is better."""
        assert entry.validation is not None and self.config.select is not None and self.evaluator is not None
        score, loss = entry.validation
        by_score = self.config.select.by == "score" and METRICS[self.evaluator.metric].bounded
        return (-score, loss) if by_score else (0, loss)
