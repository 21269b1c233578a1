"""Statistics of attention scores, reduced tile by tile: resolution (Sun et al., arXiv 2212.10554) and entropy."""

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from lengthgen.attention import Tile


def resolution(scores: np.ndarray) -> np.ndarray:
    """The attention resolution Σ p_n (p_n - p_{n+1}), where p is the softmax of the mean scores on the last axis.

    A distance that no visible pair has is NaN, and gets no weight.
    """
    scores = np.where(np.isnan(scores), -np.inf, scores)
    with np.errstate(invalid="ignore"):  # a head with no finite score has no resolution
        p = np.exp(scores - scores.max(-1, keepdims=True))
    p /= p.sum(-1, keepdims=True)
    return (p * p).sum(-1) - (p[..., :-1] * p[..., 1:]).sum(-1)


class AttentionStatistics:
    """Adds up one layer's scores by distance and its entropy by position, as an observer of its tiles."""

    def __init__(self, tokens: int, skip_first: bool = False, keep_map: bool = False) -> None:
        self.tokens = tokens
        self.skip_first = skip_first
        self.keep_map = keep_map
        # Each sum has one spare bin at its end, for whatever must not count.
        self._pairs, self._queries = torch.zeros(2, tokens + 1, dtype=torch.float64)
        self._scores = self._entropy = self._map = torch.zeros(0)  # the first tile tells the number of heads

    def __call__(self, scores: Tensor, weights: Tensor, visible: Tensor, tile: Tile) -> None:
        batch, heads, queries, keys = scores.shape
        if not self.heads:
            self._scores, self._entropy = torch.zeros(2, heads, self.tokens + 1, dtype=torch.float64)
            self._map = torch.zeros(heads, self.tokens**2 if self.keep_map else 0)
        at_q = tile.queries.index.cpu().expand(batch, -1)
        at_k = tile.keys.index.cpu().expand(batch, -1)
        asked = torch.ones_like(at_q, dtype=torch.bool) if tile.queries.real is None else tile.queries.real.cpu()

        scores = scores.detach().cpu()
        seen = visible.cpu()[:, 0] & asked[..., None]
        counted = seen & (at_k[:, None] > 0) if self.skip_first else seen
        distance = (at_q[..., None] - at_k[:, None]).where(counted, self.tokens).flatten()
        self._pairs += distance.bincount(minlength=self.tokens + 1)
        for head in range(heads):
            self._scores[head] += distance.bincount(scores[:, head].flatten().double(), self.tokens + 1)

        weights = weights.detach().cpu().transpose(0, 1)
        position = at_q.where(asked, self.tokens).flatten()
        self._queries += position.bincount(minlength=self.tokens + 1)
        shares = normalize(weights.abs(), p=1, dim=-1)  # a user's weights need not sum to 1
        self._entropy.index_add_(1, position, torch.special.entr(shares).sum(-1).flatten(1).double())
        if self.keep_map:
            seen = seen.expand(batch, queries, keys)
            self._map[:, (at_q[..., None] * self.tokens + at_k[:, None])[seen]] = weights[:, seen].float()

    @property
    def heads(self) -> int:
        """The number of heads observed. A user's layer may have none."""
        return len(self._scores)

    def mean_scores(self) -> np.ndarray:
        """The mean score of the visible pairs at each distance, as (heads, distances)."""
        return (self._scores / self._pairs)[:, :-1].numpy()

    def mean_entropy(self) -> np.ndarray:
        """The mean entropy of the attention weights in nats, as (heads, positions)."""
        return (self._entropy / self._queries)[:, :-1].numpy()

    def weights(self) -> np.ndarray:
        """The attention weights of a single example, as (heads, queries, keys). This needs `keep_map`."""
        return self._map.view(-1, self.tokens, self.tokens).numpy()
