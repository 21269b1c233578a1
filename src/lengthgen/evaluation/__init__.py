"""Scores by length, and decoding."""

from functools import singledispatch

from lengthgen.evaluation.evaluator import EvalConfig, Evaluator
from lengthgen.evaluation.exact_match import ExactMatchEvaluator
from lengthgen.evaluation.perplexity import PerplexityEvaluator
from lengthgen.evaluation.predictor import DecoderPredictor
from lengthgen.evaluation.task_evaluators import MixtureEvaluator, PairsEvaluator, RuleEvaluator
from lengthgen.tasks import DataSource, Mixture, Pairs, RuleTask, Text

__all__ = ["DecoderPredictor", "EvalConfig", "Evaluator", "evaluator_for"]


@singledispatch
def evaluator_for(task: DataSource) -> type[Evaluator]:
    """The evaluator class that scores this kind of task."""
    return ExactMatchEvaluator


evaluator_for.register(Mixture, lambda task: MixtureEvaluator)
evaluator_for.register(Pairs, lambda task: PairsEvaluator)
evaluator_for.register(RuleTask, lambda task: RuleEvaluator)
evaluator_for.register(Text, lambda task: PerplexityEvaluator)
