"""Sandwich and its logarithmic fit (Chi et al., arXiv 2212.10356)."""

from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor

from lengthgen.attention import Encoding
from lengthgen.attention.precision import constant, to_float64
from lengthgen.config.spec import Positive, Spec
from lengthgen.encodings.alibi import even_exponents
from lengthgen.encodings.sinusoidal import frequencies


class Sandwich(Encoding):
    """Adds the product of two sinusoidal embeddings to the score, divided by 8n/H on head n."""

    class Config(Spec):
        dim: Annotated[int, Field(ge=2, le=4096, multiple_of=2)] = 128
        """Channels of the embeddings, whatever the head size."""
        base: Positive = 10000.0
        """The longest wavelength of the embeddings, divided by 2π."""

    two_sided = True

    def bias(self, distance: Tensor) -> Tensor:
        distance = to_float64(distance)
        rates = frequencies(self.config.dim, self.config.base, distance.device)
        # In pieces: a million distances by all frequencies would take half a gigabyte.
        product = torch.cat([(piece[:, None] * rates).cos_().sum(1) for piece in distance.split(8192)])
        return (product - len(rates)) / constant(even_exponents(self.shape.heads), distance)[:, None]


class SmoothedSandwich(Encoding):
    """The paper's fit of Sandwich's last head, -0.825 ln(1 + distance) - 0.8, scaled by H/n on head n."""

    two_sided = True

    def bias(self, distance: Tensor) -> Tensor:
        distance = to_float64(distance)
        last_head = -0.825 * distance.log1p() - 0.8
        return last_head * 8 / constant(even_exponents(self.shape.heads), distance)[:, None]
