"""Refuses, before any work, what cannot fit in memory. The estimates are lower bounds."""

from lengthgen.devices import Hardware, require_memory
from lengthgen.errors import InputError
from lengthgen.ids import InputBounds
from lengthgen.runs.spec import TrainingSpec

MOST_TEST_TOKENS = 10**10
"""Examples × tokens at one test length."""


def check_training(training: TrainingSpec, parameters: int, hardware: Hardware) -> None:
    """Refuse a model or a batch that cannot be trained on this hardware."""
    model, train, device = training.model, training.train, hardware.device
    if train.batch_size < hardware.processes:
        raise InputError(f"must be at least {hardware.processes}, an example for each process", "train.batch_size")
    assert model.head_dim is not None and model.feed_forward is not None
    require_memory(16 * parameters, f"{parameters:,} parameters and their optimizer state", device, "model")
    tokens = train.batch_size * training.sizes.train_tokens
    kept = model.layers * (model.width + 2 * model.heads * model.head_dim) + (model.layers - 1) * 2 * model.feed_forward
    size = 24 * tokens + 2 * tokens * kept // (train.accumulate * hardware.processes)
    require_memory(
        size,
        f"batches of {tokens:,} tokens, at train.accumulate = {train.accumulate},",
        device,
        "train.batch_size",
    )


def check_tests(training: TrainingSpec, test: InputBounds, examples: int, device: str) -> None:
    """Refuse a test that has too many tokens, or that cannot fit on the device."""
    if examples * test.tokens > MOST_TEST_TOKENS:
        raise InputError(
            f"{examples:,} examples of {test.tokens:,} tokens pass the limit of {MOST_TEST_TOKENS:,} tokens in all",
            "eval.examples",
        )
    assert training.model.head_dim is not None
    size = 8 * test.tokens * training.model.heads * training.model.head_dim
    require_memory(size, f"the keys and values of {test.tokens:,} tokens", device, "eval.lengths")
