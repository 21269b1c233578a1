"""FIRE: a small network over the distance as a share of the position (Li et al., arXiv 2310.04418)."""

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from lengthgen.attention import Encoding, Shape, Tile
from lengthgen.attention.precision import widen
from lengthgen.config.spec import Count, Positive, Spec, StudySizes


class FIRE(Encoding):
    """Adds MLP(ψ(distance) / ψ(max(ID, threshold))), with ψ(x) = ln(1 + |cx|). Each layer has its own."""

    class Config(Spec):
        hidden: Count = 32
        """Units in the network's hidden layer."""
        c: Positive = 0.1
        """The start of the learned c."""
        threshold: Positive = 512.0
        """The start of the learned threshold. Keep it below the training length."""
        gain: Positive = 1.0
        """Multiplies the network's output, so that a short run can make it steep. The paper has none."""
        init_gain: Positive = 1.0
        """Multiplies the last layer's first weights. A small one keeps a large gain from starting as a random bias."""

    per_layer = True

    def __init__(self, config: Config, shape: Shape) -> None:
        super().__init__(config, shape)
        self.first = nn.Linear(1, config.hidden)
        self.second = nn.Linear(config.hidden, shape.heads)
        self.second.weight.detach().mul_(config.init_gain)
        self.c = nn.Parameter(torch.tensor(config.c))
        self.stretch = nn.Parameter(torch.tensor(1.0))
        self.values_per_pair = shape.heads

    def pair_bias(self, tile: Tile) -> Tensor:
        c = widen(self.c).abs()
        threshold = (widen(self.stretch) * self.config.threshold).abs()
        position = tile.queries.id.to(c.dtype).maximum(threshold)[..., None]
        # A division of the whole tile would cost three more passes over it in the backward pass.
        share = (c * tile.distance.abs().to(c.dtype)).log1p() * ((c * position).log1p() + 1e-6).reciprocal()
        knots, *lines = self._pieces()
        piece = torch.bucketize(share.detach(), knots)[:, None].expand(-1, self.shape.heads, -1, -1)
        # A copy of the lines for each query keeps the sums in their gradients short.
        slope, start = (line[None, :, None].expand(*piece.shape[:3], -1).gather(3, piece) for line in lines)
        return start.addcmul_(slope, share[:, None])

    def _pieces(self) -> tuple[Tensor, Tensor, Tensor]:
        """Write the network as the straight pieces that it is: their knots, and (heads, pieces) slopes and intercepts.

        It has one input and ReLU units, so each unit is on to one side of its knot.
        """
        weight, bias = widen(self.first.weight)[:, 0], widen(self.first.bias)
        flat = weight == 0
        knots, order = (-bias / weight).where(~flat, torch.inf).detach().sort()
        # Piece p lies above the first p knots. A flat unit's knot is at infinity, so no input lies above that.
        on_below = (weight < 0) | (flat & (bias > 0))
        outgoing, lines = self.config.gain * widen(self.second.weight), []
        for values in (weight, bias):
            above, below = ((outgoing * values * on).index_select(1, order) for on in (~on_below, on_below))
            lines.append(pad(above.cumsum(1), (1, 0)) + pad(below.flip(1).cumsum(1).flip(1), (0, 1)))
        return knots, lines[0], lines[1] + self.config.gain * widen(self.second.bias)[:, None]

    def warnings(self, extent: StudySizes) -> list[str]:
        if self.config.threshold <= extent.train_id:
            return []
        return [
            f"FIRE's threshold starts at {self.config.threshold:g}, above every ID in training "
            f"({extent.train_id}), so part of its network's range is never trained; lower it"
        ]
