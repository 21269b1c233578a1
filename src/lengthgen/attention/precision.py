"""The number formats in which positions are computed."""

import torch
from torch import Tensor


def exact(values: Tensor) -> Tensor:
    """Convert to float64. Apple's MPS has none, so there the values move to the CPU."""
    return (values.cpu() if values.is_mps else values).double()


def wide(dtype: torch.dtype) -> torch.dtype:
    """The format for sums over values of `dtype`: never 16 bits."""
    return torch.float64 if dtype == torch.float64 else torch.float32


def widen(values: Tensor) -> Tensor:
    """Convert 16-bit values to float32, and leave wider ones as they are."""
    return values.to(wide(values.dtype))


def like(values: Tensor, other: Tensor) -> Tensor:
    """Move `values` to the device of `other`, in its wide format."""
    return values.to(wide(other.dtype)).to(other.device)
