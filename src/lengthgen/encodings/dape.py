"""Data-adaptive positions: a small network over all heads' scores and biases (Zheng et al., arXiv 2405.14722)."""

from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn.functional import leaky_relu_

from lengthgen.attention import Encoding, Shape, Tile
from lengthgen.attention.precision import widen_like
from lengthgen.config.spec import Spec
from lengthgen.encodings.kerple import KerpleLog


class DAPE(Encoding):
    """Adds a KERPLE-log bias B to the scores z, and then a network's output for the z and B of all heads."""

    class Config(Spec):
        hidden: Annotated[int, Field(ge=1, le=1024)] = 32
        """Hidden units of the network."""

    per_layer = True
    two_sided = True

    def __init__(self, config: Config, shape: Shape) -> None:
        super().__init__(config, shape)
        self.kerple = KerpleLog(KerpleLog.Config(), shape)
        self.first = nn.Linear(2 * shape.heads, config.hidden)
        self.second = nn.Linear(config.hidden, shape.heads)
        self.values_per_pair = config.hidden // 2  # larger tiles are faster

    def rescore(self, scores: Tensor, tile: Tile) -> Tensor:
        distance = tile.distance.abs()
        bias = widen_like(self.kerple.bias(distance.flatten()), scores)
        bias = bias.unflatten(1, (len(distance), -1)).transpose(0, 1)
        first = torch.cat([self.first.weight, self.first.bias[:, None]], 1)
        first, second = (widen_like(x, scores).expand(len(scores), -1, -1) for x in (first, self.second.weight))
        # The heads are channels, and every pair is a column. With a channel of ones, the units are written only once.
        flat = scores.flatten(2)
        inputs = torch.cat([flat, bias.expand_as(flat), torch.ones_like(flat[:, :1])], 1)
        units = leaky_relu_(first.bmm(inputs))
        biased = flat + (bias + widen_like(self.second.bias, scores)[:, None])
        return torch.baddbmm(biased, second, units).view_as(scores)
