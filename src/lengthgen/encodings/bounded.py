"""Keeps a learned parameter within bounds."""

from typing import Any

import torch
from torch import Tensor


def bounded(value: Tensor, floor: float, ceiling: float) -> Tensor:
    """Clamp a parameter, but keep the gradient that leads it back inside. A plain clamp would strand it outside."""
    return _Bounded.apply(value, floor, ceiling)


class _Bounded(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, value: Tensor, floor: float, ceiling: float) -> Tensor:
        inside = value.clamp(floor, ceiling)
        ctx.save_for_backward(value - inside)
        return inside

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return gradient.where(gradient * ctx.saved_tensors[0] >= 0, 0), None, None
