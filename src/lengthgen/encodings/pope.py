"""Polar positions, which keep what a key holds apart from where it is (Gopalakrishnan et al., arXiv 2509.10534)."""

import math
from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn.functional import softplus

from lengthgen.attention import Encoding, Shape, Tile
from lengthgen.attention.precision import to_float64, widen, widen_like
from lengthgen.config.spec import Spec
from lengthgen.encodings.kerple import bounded
from lengthgen.encodings.sinusoidal import frequencies


class PoPE(Encoding):
    """Each channel is a complex number, whose size is the softplus of its value and whose angle is set by the ID."""

    class Config(Spec):
        base: Annotated[float, Field(gt=1)] = 10000.0
        """Channel c turns by base^(-c/head_dim) for each step in ID."""

    role = "rotation"
    per_layer = True
    two_sided = True

    def __init__(self, config: Config, shape: Shape) -> None:
        super().__init__(config, shape)
        self.phase = nn.Parameter(torch.zeros(shape.heads, shape.head_dim))

    def transform(self, q: Tensor, k: Tensor, tile: Tile) -> tuple[Tensor, Tensor]:
        origin = tile.queries.id[:, :1]
        at_q = to_float64(tile.queries.id - origin)[:, None, :, None]
        at_k = to_float64(tile.keys.id - origin)[:, None, :, None]
        rates = frequencies(2 * self.shape.head_dim, self.config.base, at_q.device)
        # The paper adds the phase to the keys. A tile has fewer queries, so it is taken off the queries.
        phase = to_float64(bounded(widen(self.phase), -2 * math.pi, 0))[:, None]
        return _polar(q, at_q * rates - phase), _polar(k, at_k * rates)


def _polar(x: Tensor, angles: Tensor) -> Tensor:
    """The real parts of all channels, and then their imaginary parts."""
    waves = widen_like(torch.stack([angles.cos(), angles.sin()], -2), x)
    return (softplus(widen(x), threshold=40)[..., None, :] * waves).flatten(-2).to(x.dtype)
