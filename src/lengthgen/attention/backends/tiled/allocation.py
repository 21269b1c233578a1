"""Keeps the C library's allocator from costing time or memory on long inputs."""

import ctypes
import sys
from math import prod

import numpy as np
import torch
from torch import Tensor

_HUGE = 1 << 25
"""Bytes from which the C library maps fresh memory for every allocation."""
_TRIM = getattr(ctypes.CDLL(None), "malloc_trim", None) if sys.platform == "linux" else None


def allocate(like: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Allocate an empty CPU tensor with the dtype of `like`, in huge pages if it is large.

    Fresh memory is slow to touch page by page. NumPy asks the system for huge pages, and torch does not.
    """
    size = prod(shape) * like.element_size()
    if size < _HUGE or like.requires_grad:
        return like.new_empty(shape)
    return torch.from_numpy(np.empty(size, np.uint8)).view(like.dtype).view(shape)


def release_holes() -> None:
    """Hand freed pages back to the system.

    Each tile's small autograd nodes settle in the hole that its scores leave, so glibc cannot use the hole again.
    Memory would then grow with the number of tiles, which is quadratic.
    """
    if _TRIM is not None:
        _TRIM(0)
