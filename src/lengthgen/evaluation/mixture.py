"""Exact match on each part of a mixture, and its mean."""

from dataclasses import replace
from statistics import fmean

from lengthgen.errors import InputError
from lengthgen.evaluation.evaluator import EvalConfig
from lengthgen.evaluation.exact_match import ExactMatchEvaluator
from lengthgen.evaluation.predictor import Predictor
from lengthgen.metrics import METRICS, on_test
from lengthgen.store.run_records import LengthScores
from lengthgen.tasks import Mixture, Size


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

    def _score(self, model: Predictor, size: Size) -> LengthScores:
        by_part = {name: part._score(model, size) for name, part in self.parts.items()}
        judged = [by_part[name] for name in self.task.judged]
        whole = LengthScores(size.length)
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
