"""Attention under a learned bias by distance on a CPU, where PyTorch's fused kernel has no gradient for its mask.

The forward pass is that kernel. The backward pass is written out here, in blocks that fit a core's cache. The gradient
of the bias at one distance is the sum of the scores' gradients along one diagonal, and is added up in a fixed order.
"""

import math
from functools import cache, partial
from itertools import product
from typing import Any

import torch
from torch import Tensor
from torch.linalg import vecdot

from lengthgen.attention.backends.tiled.kernels import (
    as_matrix,
    fit_to_kernel,
    gradients_by_autograd,
    needs_autograd,
    weigh,
)
from lengthgen.attention.precision import widen

_ROWS, _COLUMNS = 128, 512
_LOG2_E = math.log2(math.e)


def attend_learned(q: Tensor, k: Tensor, v: Tensor, line: Tensor, scale: float) -> Tensor:
    """Attend with reversed queries under the bias in a tile's line, with a gradient for that too."""
    out = _LearnedBias.apply(*fit_to_kernel(q, k, v), line.expand(q.shape[1], -1), scale)
    return out if out.shape[3] == v.shape[3] else out[..., : v.shape[3]]


class _LearnedBias(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, line: Tensor, scale: float) -> Tensor:
        kernel = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
        out, log_sum = kernel(q, k, v, attn_mask=as_matrix(line, k.shape[2]), scale=scale)
        ctx.save_for_backward(q, k, v, line, out, log_sum)
        ctx.scale = scale
        return out

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, line, out, log_sum = ctx.saved_tensors
        with torch.autocast("cpu", enabled=False):
            if needs_autograd(gradient):
                return *gradients_by_autograd(partial(_written_out, scale=ctx.scale), [q, k, v, line], gradient), None
            blocks = _Blocks(widen(q), widen(k), widen(v), line, ctx.scale)
            blocks.add_all(widen(gradient), widen(out), log_sum)
        return blocks.of_q.to(q.dtype), blocks.of_k.to(k.dtype), blocks.of_v.to(v.dtype), blocks.of_line, None


class _Blocks:
    """Adds up the gradients of one tile, block by block. A product adds in place only to a sum that is contiguous."""

    def __init__(self, q: Tensor, k: Tensor, v: Tensor, line: Tensor, scale: float) -> None:
        self.q, self.k, self.v, self.scale = q, k, v, scale
        self.line = line * _LOG2_E  # exp2 is faster than exp
        self.of_q, self.of_k, self.of_v = (x.new_empty(x.shape) for x in (q, k, v))
        self.of_line = line.new_zeros(line.shape)
        self.visible_until = int((line != -math.inf).any(0).nonzero().max()) + 1
        self.room = cache(partial(_Room, q))

    def add_all(self, gradient: Tensor, out: Tensor, log_sum: Tensor) -> None:
        together = torch.get_num_threads()
        for row, head in product(range(len(out)), range(0, out.shape[1], together)):
            own = row, slice(head, head + together)
            self._add_heads(own, gradient[own].contiguous(), out[own], log_sum[own])

    def _add_heads(self, own: tuple[int, slice], gradient: Tensor, out: Tensor, log_sum: Tensor) -> None:
        """Add the gradients of a few heads of one row."""
        by_query = self.q[own] * self.scale, gradient, log_sum[..., None] * _LOG2_E, vecdot(gradient, out)[..., None]
        queries = list(zip(*(x.split(_ROWS, 1) for x in by_query), strict=True))
        of_queries = [q.new_zeros(q.shape) for q, *_ in queries]
        bias, of_line = as_matrix(self.line[own[1]], self.k.shape[2])[0], self.of_line[own[1]]
        for left in range(0, self.k.shape[2], _COLUMNS):
            seen = *own, slice(left, left + _COLUMNS)
            k, k_turned, v_turned = self.k[seen], self.k[seen].mT, self.v[seen].mT
            of_k, of_v = k.new_zeros(k.shape), k.new_zeros(k.shape)
            blocks = range(left, self.visible_until, _ROWS), bias[..., seen[2]].split(_ROWS, 1), queries, of_queries
            for start, own_bias, (q, of_out, log_sum, mean), of_q in zip(*blocks, strict=False):
                room = self.room(*own_bias.shape)
                torch.sub(own_bias, log_sum, out=room.weights).baddbmm_(q, k_turned, alpha=_LOG2_E).exp2_()
                of_v.baddbmm_(room.weights_turned, of_out)
                torch.bmm(of_out, v_turned, out=room.of_weights).sub_(mean)
                torch.mul(room.of_weights, room.weights, out=room.of_scores)
                of_q.baddbmm_(room.of_scores, k, alpha=self.scale)
                of_k.baddbmm_(room.of_scores_turned, q)
                of_line.narrow(1, start, room.sheared.shape[2]).add_(room.sheared.sum(1))
            self.of_k[seen], self.of_v[seen] = of_k, of_v
        torch.cat(of_queries, 1, out=self.of_q[own])


class _Room:
    """The memory for one block's weights and gradients, with its views, which all blocks of that shape use."""

    def __init__(self, like: Tensor, heads: int, rows: int, columns: int) -> None:
        self.weights, self.of_weights = like.new_empty((2, heads, rows, columns))
        padded = like.new_zeros((heads, rows, columns + rows))
        self.of_scores = padded[..., :columns]
        self.sheared = padded.as_strided((heads, rows, columns + rows - 1), (padded.stride(0), padded.stride(1) - 1, 1))
        """`of_scores` with each row moved one column further right, so that each diagonal is a column."""
        self.weights_turned, self.of_scores_turned = self.weights.mT, self.of_scores.mT


def _written_out(q: Tensor, k: Tensor, v: Tensor, line: Tensor, scale: float) -> Tensor:
    return weigh(widen(q) @ widen(k).mT * scale + as_matrix(line, k.shape[2]), v)
