"""The kernels for one tile, once its queries and keys are transformed. Tensors are (batch, heads, n, dim)."""

from collections.abc import Callable
from itertools import groupby

import torch
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention

from lengthgen.attention.precision import NEGLIGIBLE, widen

# exp() of a score this far below the row's highest is exactly 0, subnormal numbers included.
_UNDERFLOW = {torch.float32: 105.0, torch.float64: 746.0}
_SKIP_STEP = 64
"""Keys are skipped in multiples of this, so that heads of like reach share one call of the kernel."""


class DistanceBias:
    """A (heads, n) table of biases by distance, laid out so that the bias matrix of any tile is a view of it.

    With a tile's queries in reverse, each row of the matrix is the row above it shifted by one, so all rows lie in one
    vector per head: the tile's *line*. The table ends at distance `size` - 1. `future` is the bias before its start.
    """

    def __init__(self, table: Tensor, size: int, most_queries: int, future: float) -> None:
        self._size = size
        self._line = pad(table.flip(-1), (0, most_queries - 1), value=future)

    def line(self, queries: int, keys: int, ahead: int) -> Tensor:
        """The (heads, queries + keys - 1) line of a tile in which `ahead` keys follow the last query."""
        return self._line.narrow(1, self._size - keys + ahead, queries + keys - 1)


def as_matrix(line: Tensor, keys: int) -> Tensor:
    """View a tile's line as its bias (1, heads, queries, keys), with the queries in reverse."""
    return line.unfold(-1, keys, 1)[None]


def by_distance(
    q: Tensor, k: Tensor, v: Tensor, line: Tensor, reach: list[int] | None, kernel: Callable[..., Tensor]
) -> Tensor:
    """Compute attention with a bias by distance and no dense mask. `kernel` takes reversed queries and a line."""
    queries, keys = q.shape[2], k.shape[2]
    q = q.flip(2)
    if reach is None:
        return kernel(q, k, v, line).flip(2)
    line = line.expand(q.shape[1], -1)
    first_keys = [max(keys - queries - distance, 0) // _SKIP_STEP * _SKIP_STEP for distance in reach]
    outputs = []
    heads = slice(0, 0)
    for first, group in groupby(first_keys):
        heads = slice(heads.stop, heads.stop + len(list(group)))
        outputs.append(kernel(q[:, heads], k[:, heads, first:], v[:, heads, first:], line[heads, first:]))
    return torch.cat(outputs, 1).flip(2)


@torch.no_grad()
def find_reach(q: Tensor, k: Tensor, table: Tensor, scale: float, backward: bool) -> list[int] | None:
    """Find for each head a distance past which no weight counts, or None if nothing can be skipped.

    A row's highest score is at least the query's score on itself, and by Cauchy-Schwarz no product
    exceeds that one by more than 2 |q| |k|. The 1% covers rounding in the norms and the products.
    """
    if q.shape[2] < _SKIP_STEP:
        return None
    drop = table[:, :1] - table
    least = NEGLIGIBLE[table.dtype] if backward else _UNDERFLOW[table.dtype]
    if drop.max() < least:
        return None
    q_norm, k_norm = (torch.linalg.vector_norm(x, dim=-1, dtype=table.dtype).amax((0, 2)) for x in (q, k))
    k_norm = k_norm.repeat_interleave(len(q_norm) // len(k_norm))
    limit = 1.01 * (least + 2 * abs(scale) * q_norm * k_norm)
    matters = ~(drop > limit[:, None])  # so that a NaN skips nothing
    return (matters * torch.arange(table.shape[1])).amax(1).tolist()


def has_fused_kernel(device: str, q: Tensor, v: Tensor) -> bool:
    """Whether PyTorch has a fused kernel for these queries and values. Where it has none, it writes all scores out."""
    return device == "cpu" or (device == "cuda" and q.dtype != torch.float64 and max(q.shape[3], v.shape[3]) % 8 == 0)


def fused(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float, causal: bool = False) -> Tensor:
    """Call PyTorch's fused kernel, with a 4-D mask or none. `causal` needs as many queries as keys."""
    fitted_q, fitted_k, fitted_v = fit_to_kernel(q, k, v)
    out = scaled_dot_product_attention(fitted_q, fitted_k, fitted_v, mask, is_causal=causal, scale=scale)
    return out if out.shape[3] == v.shape[3] else out[..., : v.shape[3]]


def with_adjacent_channels(x: Tensor) -> Tensor:
    """Copy a tensor whose channels do not lie side by side in memory."""
    return x if x.stride(3) == 1 else x.clone(memory_format=torch.contiguous_format)


def fit_to_kernel(q: Tensor, k: Tensor, v: Tensor) -> list[Tensor]:
    """Give the tensors one head size, by channels of zeros, and adjacent channels.

    On any others, PyTorch's public kernel writes all scores out, and its private one reads the wrong memory.
    """
    size = max(q.shape[3], v.shape[3])
    return [with_adjacent_channels(x if x.shape[3] == size else pad(x, (0, size - x.shape[3]))) for x in (q, k, v)]


def weigh(scores: Tensor, v: Tensor) -> Tensor:
    """Average the values by the softmax of scores that are written out and masked."""
    return (scores.softmax(-1) @ widen(v)).to(v.dtype)
