"""What an encoding does to scores before any training."""

from dataclasses import dataclass

import numpy as np
import torch

from lengthgen.attention import Call, Encoding
from lengthgen.attention.api import plan_and_attend
from lengthgen.attention.layer import PlanArguments
from lengthgen.devices import require_memory
from lengthgen.diagnostics.resolution import AttentionStatistics, resolution
from lengthgen.encodings.pope import PoPE
from lengthgen.errors import InputError

MOST_DISTANCES = 1 << 17


@dataclass
class ScoreCurve:
    """An encoding's score against distance, before any training."""

    scores: np.ndarray
    """(heads, distances): the score minus the score at distance 0."""

    @property
    def resolution(self) -> np.ndarray:
        """The attention resolution of each head."""
        return resolution(self.scores)

    @property
    def log_fit(self) -> np.ndarray:
        """Each head's a and b in the least-squares fit a ln(1 + distance) + b, as (heads, 2)."""
        return np.polyfit(np.log1p(np.arange(self.scores.shape[1])), self.scores.T, 1).T


def _softplus_stand_in() -> float:
    """The x with softplus(x)² = E[softplus(z)²] for a standard normal z. Without the softplus, x would be 1."""
    nodes, weights = np.polynomial.hermite_e.hermegauss(40)
    return float(np.log(np.expm1(np.average(np.logaddexp(0, nodes) ** 2, weights=weights) ** 0.5)))


@torch.no_grad()
def score_curve(encoding: Encoding, length: int = 1024) -> ScoreCurve:
    """Compute an encoding's score against distance, for a query and key that match.

    That is the bias itself for a bias. For a rotation it is the expected score when q = k is standard
    normal. An absolute encoding acts on the input, so its curve is flat.
    """
    if not 2 <= length <= MOST_DISTANCES:
        raise InputError(f"must be from 2 to {MOST_DISTANCES:,}, not {length:,}", "length")
    shape = encoding.shape
    require_memory(16 * length * shape.heads * shape.head_dim, f"{length:,} keys of these heads", "cpu", "length")
    weight = next(encoding.parameters(), torch.zeros(()))
    if any(part.uses("_products") for part in encoding.parts()):
        raise InputError("this encoding has no score by distance: it depends on the tokens in between alone")
    value = _softplus_stand_in() if any(isinstance(part, PoPE) for part in encoding.parts()) else 1.0
    k = torch.full((), value, device=weight.device).expand(1, shape.heads, length, shape.head_dim)
    ids = torch.arange(length)[None, :, None].expand(1, -1, shape.levels)
    hidden = k.new_zeros(()).expand(1, length, shape.width)
    statistics = AttentionStatistics(length)
    plan_and_attend(k[:, :, -1:], k, k, Call(encoding, hidden=hidden, observer=statistics), PlanArguments(ids=ids))
    scores = statistics.mean_scores()
    if np.isnan(scores).any():
        raise InputError(f"the encoding's score is NaN at distance {np.isnan(scores).any(0).argmax():,}")
    return ScoreCurve(scores - scores[:, :1])
