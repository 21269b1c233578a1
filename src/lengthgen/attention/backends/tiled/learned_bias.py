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
        return blocks.grad_q.to(q.dtype), blocks.grad_k.to(k.dtype), blocks.grad_v.to(v.dtype), blocks.grad_line, None


class _Blocks:
    """Adds up the gradients of one tile, block by block. A product adds in place only to a sum that is contiguous."""

    def __init__(self, q: Tensor, k: Tensor, v: Tensor, line: Tensor, scale: float) -> None:
        self.q, self.k, self.v = q, k, v
        self.scale = scale
        self.line = line * _LOG2_E  # exp2 is faster than exp
        self.grad_q, self.grad_k, self.grad_v = (x.new_empty(x.shape) for x in (q, k, v))
        self.grad_line = line.new_zeros(line.shape)
        self.visible_until = int((line != -math.inf).any(0).nonzero().max()) + 1
        self.buffers = cache(partial(_Buffers, q))

    def add_all(self, grad_out: Tensor, out: Tensor, log_sum: Tensor) -> None:
        together = torch.get_num_threads()  # one head per thread
        for row, head in product(range(len(out)), range(0, out.shape[1], together)):
            heads = slice(head, head + together)
            self._add_heads(row, heads, grad_out[row, heads].contiguous(), out[row, heads], log_sum[row, heads])

    def _add_heads(self, row: int, heads: slice, grad_out: Tensor, out: Tensor, log_sum: Tensor) -> None:
        """Add the gradients of a few heads of one row."""
        mean = vecdot(grad_out, out)[..., None]  # of the weights' gradients, which a softmax's backward pass subtracts
        by_query = self.q[row, heads] * self.scale, grad_out, log_sum[..., None] * _LOG2_E, mean
        query_blocks = list(zip(*(x.split(_ROWS, 1) for x in by_query), strict=True))
        grad_q_blocks = [q.new_zeros(q.shape) for q, *_ in query_blocks]
        biases = as_matrix(self.line[heads], self.k.shape[2])[0]
        grad_line = self.grad_line[heads]
        for left in range(0, self.k.shape[2], _COLUMNS):
            columns = slice(left, left + _COLUMNS)
            k = self.k[row, heads, columns]
            k_t, v_t = k.mT, self.v[row, heads, columns].mT
            grad_k, grad_v = k.new_zeros(k.shape), k.new_zeros(k.shape)
            # Where each block starts in the line. The blocks after these are hidden by causality.
            starts = range(left, self.visible_until, _ROWS)
            blocks = zip(starts, biases[..., columns].split(_ROWS, 1), query_blocks, grad_q_blocks, strict=False)
            for start, bias, (q, grad_out, log_sum, mean), grad_q in blocks:
                buffers = self.buffers(*bias.shape)
                torch.sub(bias, log_sum, out=buffers.weights).baddbmm_(q, k_t, alpha=_LOG2_E).exp2_()
                grad_v.baddbmm_(buffers.weights_t, grad_out)
                torch.bmm(grad_out, v_t, out=buffers.grad_weights).sub_(mean)
                torch.mul(buffers.grad_weights, buffers.weights, out=buffers.grad_scores)
                grad_q.baddbmm_(buffers.grad_scores, k, alpha=self.scale)
                grad_k.baddbmm_(buffers.grad_scores_t, q)
                grad_line.narrow(1, start, buffers.sheared.shape[2]).add_(buffers.sheared.sum(1))
            self.grad_k[row, heads, columns] = grad_k
            self.grad_v[row, heads, columns] = grad_v
        torch.cat(grad_q_blocks, 1, out=self.grad_q[row, heads])


class _Buffers:
    """The memory for one block's weights and gradients, with its views, which all blocks of that shape use."""

    def __init__(self, like: Tensor, heads: int, rows: int, columns: int) -> None:
        self.weights, self.grad_weights = like.new_empty((2, heads, rows, columns))
        padded = like.new_zeros((heads, rows, columns + rows))
        self.grad_scores = padded[..., :columns]
        self.sheared = padded.as_strided((heads, rows, columns + rows - 1), (padded.stride(0), padded.stride(1) - 1, 1))
        """`grad_scores` with each row moved one column further right, so that each diagonal is a column."""
        self.weights_t = self.weights.mT
        self.grad_scores_t = self.grad_scores.mT


def _written_out(q: Tensor, k: Tensor, v: Tensor, line: Tensor, scale: float) -> Tensor:
    return weigh(widen(q) @ widen(k).mT * scale + as_matrix(line, k.shape[2]), v)
