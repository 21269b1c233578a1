"""Stick-breaking attention (Tan et al., arXiv 2410.17980)."""

import math

from torch import Tensor
from torch.nn.functional import softplus, threshold

from lengthgen.attention import Tile, Weighting
from lengthgen.attention.precision import NEGLIGIBLE
from lengthgen.attention.scores import sum_to_row_end


class StickBreaking(Weighting):
    """From the nearest earlier key back, each key takes sigmoid(score) of what is left. The query keeps the rest."""

    def weigh(self, scores: Tensor, visible: Tensor, tile: Tile) -> Tensor:
        own = tile.is_own[:, None]
        negligible = NEGLIGIBLE[scores.dtype]

        def spent_by(columns: slice) -> Tensor:
            return softplus(scores[..., columns].masked_fill(own[..., columns], -math.inf), threshold=negligible)

        # ln sigmoid(z) = z - softplus(z), and ln(1 - sigmoid(z)) = -softplus(z).
        spent = sum_to_row_end(spent_by, scores, negligible)
        columns = slice(-spent.shape[3], None)
        logs = (-spent[..., :1]).where(own[..., columns], scores[..., columns] - spent)
        return threshold(logs, -negligible, -math.inf).exp()
