"""Refuses, before any work, what cannot fit in memory. The estimates are lower bounds."""

from lengthgen.devices import Hardware, require_memory
from lengthgen.errors import InputError, under
from lengthgen.methods.method import Method
from lengthgen.tasks import DataSource, Size

MOST_TEST_TOKENS = 10**10
"""Examples × tokens at one test length."""
_BYTES_PER_TOKEN = 100
"""What a task holds for each token while it writes an example."""
_BYTES_PER_PARAMETER = 24
"""A parameter has a value, a gradient and two averages, and is copied twice when it is saved."""


def check_model(method: Method, device: str, parameters: int = 0) -> None:
    """Refuse a model that cannot be trained on the device. Without its `parameters`, only its matrices count."""
    model = method.model
    assert model.head_dim is not None and model.feed_forward is not None
    attention = 2 * (model.heads + model.key_heads) * model.head_dim
    parameters = parameters or model.layers * model.width * (attention + 2 * model.feed_forward)
    size = _BYTES_PER_PARAMETER * parameters
    require_memory(size, f"{parameters:,} parameters and their optimizer state", device, "model")


def check_stack(method: Method, runs: int, parameters: int, hardware: Hardware) -> None:
    """Refuse a stack of this many runs if they cannot be trained as one."""
    if runs == 1:
        return
    if hardware.processes > 1:
        raise InputError("must be 1 where several processes train each run together", "train.stack")
    size = runs * (_BYTES_PER_PARAMETER * parameters + _batch_bytes(method, method.sizes.train_tokens, 1))
    require_memory(size, f"{runs:,} stacked runs", hardware.device, "train.stack")


def _batch_bytes(method: Method, tokens: int, processes: int) -> int:
    """The memory of a batch's tokens, IDs and targets, and of the activations of the rows that go at once."""
    model = method.model
    train = method.train
    assert model.head_dim is not None and model.feed_forward is not None
    keys_and_values = 2 * model.key_heads * model.head_dim
    kept = model.passes * (model.width + keys_and_values) + (model.passes - 1) * 2 * model.feed_forward
    rows = max(train.batch_size // (train.accumulate * processes), 1)
    return 24 * train.batch_size * tokens + 2 * rows * tokens * kept


def check_batches(method: Method, tokens: int, hardware: Hardware) -> None:
    """Refuse training batches that cannot fit, given the tokens of the longest example."""
    train = method.train
    device = hardware.device
    if train.batch_size < hardware.processes:
        raise InputError(f"must be at least {hardware.processes}, an example for each process", "train.batch_size")
    require_memory(_BYTES_PER_TOKEN * tokens, f"examples of {tokens:,} tokens", "cpu", "task.train_length")
    require_memory(
        _batch_bytes(method, tokens, hardware.processes),
        f"batches of {train.batch_size:,} × {tokens:,} tokens, at train.accumulate = {train.accumulate},",
        device,
        "train.batch_size" if train.batch_size > tokens else "task.train_length",
    )
    if train.examples is not None:
        pool = train.examples // train.batch_size
        require_memory(8 * pool, f"the places of {pool:,} batches in their order", device, "train.examples")


def _cache_bytes_per_token(method: Method) -> int:
    """What one block keeps of a token: its position, and its key and value in fp32."""
    assert method.model.head_dim is not None
    return 24 + 8 * method.model.key_heads * method.model.head_dim


def check_input(method: Method, tokens: int, device: str, key: str = "") -> None:
    """Refuse one input of this many tokens if it cannot fit."""
    size = tokens * _cache_bytes_per_token(method)
    require_memory(_BYTES_PER_TOKEN * tokens, f"examples of {tokens:,} tokens", "cpu", key)
    require_memory(size, f"the keys and values of {tokens:,} tokens", device, key)


def check_decoding(method: Method, tokens: int, unbounded: int, device: str) -> None:
    """Refuse to decode this many tokens if they cannot fit. `unbounded` counts the blocks that keep every key."""
    check_input(method, tokens, device)
    per_token = unbounded * _cache_bytes_per_token(method)
    if device == "cpu":  # where the example lies too
        per_token += _BYTES_PER_TOKEN
    require_memory(per_token * tokens, f"the keys and values of {tokens:,} tokens", device)


def check_tests(
    method: Method, task: DataSource, size: Size, examples: int, device: str, section: str = "eval."
) -> None:
    """Refuse a test that has too many tokens, or that cannot fit. `section` starts the names of its two keys."""
    with under(f"{section}lengths"):
        check_input(method, task.least_tokens(size), device)  # first, since `footprint` writes an example
        tokens = task.footprint(size).tokens
        check_input(method, tokens, device)
    if examples * tokens > MOST_TEST_TOKENS:
        raise InputError(
            f"{examples:,} examples of {tokens:,} tokens pass the limit of {MOST_TEST_TOKENS:,} tokens in all",
            f"{section}examples",
        )
