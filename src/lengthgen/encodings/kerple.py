"""KERPLE: a learned two-parameter decay for each head (Chi et al., arXiv 2205.09921)."""

import math
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from lengthgen.attention import Encoding, Shape
from lengthgen.attention.precision import widen
from lengthgen.config.spec import Spec

_FLOOR = 0.01


class _Kerple(Encoding):
    starts_below: ClassVar[tuple[float, float]]
    """r1 and r2 start at random values from 0 up to these."""
    r2_ceiling: ClassVar[float] = math.inf
    two_sided = True

    def __init__(self, config: Spec, shape: Shape) -> None:
        super().__init__(config, shape)
        self.r1 = nn.Parameter(torch.rand(shape.heads) * self.starts_below[0])
        self.r2 = nn.Parameter(torch.rand(shape.heads) * self.starts_below[1])

    def _rates(self) -> tuple[Tensor, Tensor]:
        r1 = bounded(widen(self.r1)[:, None], _FLOOR, math.inf)
        r2 = bounded(widen(self.r2)[:, None], _FLOOR, self.r2_ceiling)
        return r1, r2


class KerpleLog(_Kerple):
    """Subtracts r1 ln(1 + r2 × distance), with r1 and r2 learned for each head and shared by all layers."""

    starts_below = (2.0, 1.0)

    def bias(self, distance: Tensor) -> Tensor:
        r1, r2 = self._rates()
        return -r1 * (r2 * distance).log1p()


class KerplePower(_Kerple):
    """Subtracts r1 × distance^r2, with r1 and r2 learned for each head and shared by all layers."""

    starts_below = (1.0, 2.0)
    r2_ceiling = 2.0

    def bias(self, distance: Tensor) -> Tensor:
        r1, r2 = self._rates()
        return -r1 * distance.to(r2.dtype) ** r2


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
