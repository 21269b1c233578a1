"""Scores by length, and decoding."""

from lengthgen.evaluation.evaluator import EvalConfig, Evaluator
from lengthgen.evaluation.predictor import DecoderPredictor
from lengthgen.evaluation.task_evaluators import evaluator_for

__all__ = ["DecoderPredictor", "EvalConfig", "Evaluator", "evaluator_for"]
