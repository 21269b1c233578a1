"""PaTH: each token reflects the keys before it (Yang et al., arXiv 2505.16381).

The product of a chunk's reflections is I − WᵀTW, where T is one triangular solve. So a tile needs only matrix products.
"""

from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn.functional import linear, normalize, pad, silu

from lengthgen.attention import Encoding, Shape, Tile
from lengthgen.attention.precision import widen, widen_like
from lengthgen.config.spec import Spec

_TAPS = 3


class PaTH(Encoding):
    """The score is kⱼ·Hⱼ₊₁ … Hᵢ qᵢ, with a reflection H = I − b w wᵀ that each token computes. It ignores IDs."""

    class Config(Spec):
        rank: Annotated[int, Field(ge=1, le=4096)] = 32
        """The rank of the projection that gives w."""

    role = "rotation"
    per_layer = True
    multi_level = True
    _reads_row = True

    def __init__(self, config: Config, shape: Shape) -> None:
        super().__init__(config, shape)
        channels = shape.heads * shape.head_dim
        self.down = nn.Linear(shape.width, config.rank, bias=False)
        self.up = nn.Linear(config.rank, channels, bias=False)
        self.taps = nn.Parameter(torch.empty(channels, _TAPS).uniform_(-(_TAPS**-0.5), _TAPS**-0.5))
        self.strength = nn.Linear(shape.width, shape.heads)

    def note(self, hidden: Tensor, real: Tensor | None, last: Tensor | None) -> Tensor:
        """Each token's w and b for all heads, and then the newest inputs of the convolution."""
        down = widen(self.down.weight)
        hidden = hidden.to(down.dtype)
        kept = (_TAPS - 1) * self.config.rank
        before = hidden.new_zeros(len(hidden), 1, kept) if last is None else last[..., -kept:]
        recent = _last_real(linear(hidden, down), before.reshape(len(hidden), _TAPS - 1, -1), real)
        # The projection up and the convolution are one matrix, so only the low-rank inputs need to be kept.
        up_and_taps = (widen(self.taps)[:, :, None] * widen(self.up.weight)[:, None]).flatten(1)
        w = normalize(silu(linear(recent, up_and_taps)).unflatten(-1, (self.shape.heads, -1)), dim=-1).flatten(2)
        b = 2 * linear(hidden, widen(self.strength.weight), widen(self.strength.bias)).sigmoid()
        if real is not None:
            b = b * real[..., None]
        return torch.cat([w, b, recent[..., -kept:]], -1)

    def _products(self, q: Tensor, k: Tensor, tile: Tile) -> Tensor:
        """Compute the scores. The queries must be the last of the keys, and no token between two keys is left out."""
        heads = self.shape.heads
        queries = q.shape[2]
        keys, dim = k.shape[2:]
        w, b, _ = widen_like(tile.keys.notes[self], q).tensor_split([heads * dim, heads * (dim + 1)], -1)
        w = w.unflatten(-1, (heads, dim)).transpose(1, 2)
        b = b.mT[..., None]

        # Chunks are cut so that one starts with the first query. The tokens that fill them up reflect nothing.
        size = min(32 if dim <= 32 else 64, keys)
        left = (queries - keys) % size
        right = -queries % size
        k, w, b = (pad(x, (0, 0, left, right)).unflatten(2, (-1, size)) for x in (k, w, b))
        q = pad(q, (0, 0, 0, right)).unflatten(2, (-1, size))
        within, chunk_queries, chunk_keys, passing = (x.unbind(2) for x in _reflect(q, k, w, b))
        earlier = len(chunk_keys) - len(chunk_queries)  # the chunks before the first query

        # From the last chunk back, the queries pass through each chunk that holds queries.
        columns = []
        q = q.new_empty((*q.shape[:2], 0, dim))
        for n in reversed(range(len(chunk_queries))):
            scores = torch.cat([within[n], q @ chunk_keys[earlier + n].mT], 2)
            columns.append(pad(scores, (0, 0, n * size, 0))[:, :, :queries])
            q = torch.cat([chunk_queries[n], q @ passing[earlier + n]], 2)
        if earlier:
            columns.append(q[:, :, :queries] @ _carry(chunk_keys[:earlier], passing[:earlier])[:, :, left:].mT)
        columns[0] = columns[0][..., : size - right]
        return torch.cat(columns[::-1], -1)


def _last_real(values: Tensor, before: Tensor, real: Tensor | None) -> Tensor:
    """For each token, the values of the last few real tokens up to it, side by side. `before` precedes them all."""
    if real is None:
        listed = torch.cat([before, values], 1)
        return torch.cat([listed[:, tap : tap + values.shape[1]] for tap in range(_TAPS)], -1)
    real_first = (~real).argsort(dim=1, stable=True)
    listed = pad(torch.cat([before, values.take_along_dim(real_first[..., None], 1)], 1), (0, 0, 1, 0))
    return torch.cat([listed.take_along_dim(real.cumsum(1)[..., None] + tap, 1) for tap in range(_TAPS)], -1)


def _reflect(q: Tensor, k: Tensor, w: Tensor, b: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Apply each chunk's own reflections. Tensors are (batch, heads, chunks, ...), and the last chunks have queries."""
    own = slice(-q.shape[2], None)
    scaled = b * w
    eye = torch.eye(k.shape[-2], dtype=k.dtype, device=k.device)
    # The solve reads only what lies below the diagonal. T is this inverse with each row times its b.
    inverse = torch.linalg.solve_triangular(w @ scaled.mT, eye, upper=False, unitriangular=True)
    undone = inverse @ w
    solved = inverse @ (w @ k.mT).tril(-1)
    on_queries = (q @ scaled[:, :, own].mT).tril()
    own_scores = q @ k[:, :, own].mT - on_queries @ solved[:, :, own]
    queries_at_start = q - on_queries @ undone[:, :, own]
    keys_at_end = k - solved.mT @ scaled
    # This (dim, dim) matrix carries a query back through the whole chunk.
    passing = torch.eye(k.shape[-1], dtype=k.dtype, device=k.device) - scaled.mT @ undone
    return own_scores, queries_at_start, keys_at_end, passing


def _carry(keys: tuple[Tensor, ...], passing: tuple[Tensor, ...]) -> Tensor:
    """Carry the keys of all chunks on to the end of the last one, and join them."""
    carried = [keys[-1]]
    through = passing[-1]
    for chunk_keys, chunk_passing in zip(keys[-2::-1], passing[-2::-1], strict=True):
        carried.append(chunk_keys @ through.mT)
        through = through @ chunk_passing
    return torch.cat(carried[::-1], 2)
