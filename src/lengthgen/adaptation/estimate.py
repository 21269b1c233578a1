"""The time and the memory that an adaptation will take."""

import math
from typing import NamedTuple

from lengthgen.adaptation.exam import Exam
from lengthgen.adaptation.training import CURVATURE_LESSONS, FORECASTS, AdaptationTrainer
from lengthgen.devices import require_memory
from lengthgen.pretrained.model_info import FlopCount
from lengthgen.probe.forecaster import USUAL_PASSAGES
from lengthgen.store.adaptation_records import AdaptationProgress

_PASSES_PER_LESSON = 3.6
"""The source's pass, the student's, and its backward pass, in which most weights need no gradient."""
_BYTES_PER_TRAINED = 24
"""The weight, its change, the gradient of each, and Adam's two moments."""
_KEPT_PER_LAYER = 24
_ALIVE_IN_A_PASS = 16
"""These two count a token's activations, in multiples of the model's width."""
_RUNTIME_BYTES = 800_000_000
"""Python, its libraries and the tokenizing of the text."""
_QUESTION_TOKENS = 1500
"""The questions about one context cost about as much as reading so many more tokens."""


class AdaptationCost(NamedTuple):
    """What is left to do."""

    training_seconds: float
    """If training takes all its steps."""
    test_seconds: float
    memory: int
    """The peak, in bytes on one device."""


def estimate(trainer: AdaptationTrainer, progress: AdaptationProgress) -> AdaptationCost:
    """Time one lesson, and count the rest. Refuse an adaptation that cannot fit in memory."""
    subject = trainer.subject
    memory = _memory(trainer)
    count = FlopCount(subject.model)

    def flops(tokens: int) -> float:
        return count(tokens, tokens**2 / 2, min(tokens // 4, 256))

    lesson = trainer.time_a_lesson()
    pace = lesson / (_PASSES_PER_LESSON * flops(trainer.lessons.size))
    steps = 0 if progress.stage == "done" else subject.options.steps - progress.step
    lessons = steps * math.ceil(trainer.batch / trainer.group.world_size) + CURVATURE_LESSONS
    one_forecast = USUAL_PASSAGES * flops(subject.short) * pace + 2 * lesson
    forecasts = FORECASTS * steps / subject.options.steps * one_forecast
    of_one_model = [length for length, _ in Exam(subject).contexts()]
    of_both = of_one_model + of_one_model
    lengths = of_both[len(progress.scores) :]
    test = sum(flops(length) + count(_QUESTION_TOKENS, _QUESTION_TOKENS * length, 0) for length in lengths)
    return AdaptationCost(lessons * lesson + forecasts, test * pace, memory)


def _memory(trainer: AdaptationTrainer) -> int:
    subject = trainer.subject
    config = subject.model.config.get_text_config()
    weights = sum(weight.nbytes for weight in subject.model.parameters())
    token = config.hidden_size * subject.model.dtype.itemsize
    layers = config.num_hidden_layers
    logits = 4 * 4 * config.vocab_size  # the source's, and their probabilities
    activations = trainer.lessons.size * (_KEPT_PER_LAYER * layers * token + logits)
    trained = _BYTES_PER_TRAINED * trainer.student.size
    training = weights + trained + activations
    require_memory(training, "the weights and their training", subject.device, "" if subject.rank else "lora")
    heads = config.num_attention_heads
    cache = 2 * layers * token * (getattr(config, "num_key_value_heads", None) or heads) // heads
    test = weights + subject.length * (2 * cache + _ALIVE_IN_A_PASS * token)  # an answer is decoded from a copy
    require_memory(test, f"the weights and a test of {subject.length:,} tokens", subject.device, "length")
    if subject.device != "cpu":
        require_memory(weights, "the weights that are saved", "cpu")
        return max(training, test)
    require_memory(weights + trained + weights, "the weights, their training and the copy that is saved", "cpu")
    return max(training, test) + weights + trained + _RUNTIME_BYTES  # saving copies both, in the CPU's memory
