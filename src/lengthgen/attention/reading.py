"""Says where a tensor's values may not be read: in a compiled graph, and on a device during a training step."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

_open_blocks = 0
"""How many `without_waiting` blocks are open. All threads share it, since a GPU's backward pass has its own."""


@contextmanager
def without_waiting() -> Iterator[None]:
    """Keep the built-in encodings and patterns from reading values back from a device inside the block."""
    global _open_blocks
    _open_blocks += 1
    try:
        yield
    finally:
        _open_blocks -= 1


def may_read(values: Tensor) -> bool:
    """Whether Python may look at these values now."""
    return not torch.compiler.is_compiling() and (values.is_cpu or not _open_blocks)


def assert_on_device(condition: Tensor, fault: str) -> bool:
    """Read a condition. Where that is not allowed, assume it, and have the device raise `fault` if it is false."""
    if may_read(condition):
        return bool(condition)
    torch._assert_async(condition, fault)
    return True
