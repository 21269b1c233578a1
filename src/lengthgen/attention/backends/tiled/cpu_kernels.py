"""Two uses of PyTorch's fused CPU kernel that need a backward pass of their own: joined parts and a learned bias."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from itertools import product
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._C._functorch import is_batchedtensor, is_legacy_batchedtensor
from torch.linalg import vecdot

from lengthgen.attention.backends.tiled.kernels import as_matrix, fit_to_kernel, weigh
from lengthgen.attention.hooks import needs_gradient
from lengthgen.attention.precision import widen

_ROWS, _COLUMNS = 128, 512
_LOG2_E = math.log2(math.e)


class SoftmaxPart(NamedTuple):
    """Transformed queries and keys with their values, as (batch, heads, n, dim), and the pairs of them that count."""

    q: Tensor
    k: Tensor
    v: Tensor
    visible: Tensor


def attend_joined(parts: list[SoftmaxPart], scale: float) -> Tensor:
    """Attend to the visible keys of all parts in one softmax.

    The kernel's backward pass needs only a query's output and the logarithm of its softmax's sum. Given those of the
    whole softmax, it yields each part's exact gradient.
    """
    fitted = [SoftmaxPart._make([*fit_to_kernel(q, k, v), visible]) for q, k, v, visible in parts]
    tensors = [x for part in fitted for x in part]  # autograd sees only tensors that are arguments themselves
    if needs_gradient(tensors, []):
        out = _Joined.apply(scale, *tensors)
    else:
        out, _ = _joined_forward(fitted, scale)
    return out[..., : parts[0].v.shape[3]]


def _spans(part: SoftmaxPart) -> Iterator[tuple[slice, Tensor | None]]:
    """Yield the first keys, which all queries see and which so need no mask, and then the rest with their mask."""
    common = int(part.visible.view(torch.uint8).flatten(0, -2).amin(0).cumprod(0).sum())
    if common:
        yield slice(common), None
    if common < part.k.shape[2]:
        yield slice(common, None), part.q.new_zeros(()).where(part.visible[..., common:], -math.inf)


def _joined_forward(parts: list[SoftmaxPart], scale: float) -> tuple[Tensor, Tensor]:
    """Return the output, and the logarithm of each softmax's sum."""
    kernel = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
    outputs, log_sums = [], []
    for part in parts:
        for keys, mask in _spans(part):
            out, log_sum = kernel(part.q, part.k[:, :, keys], part.v[:, :, keys], attn_mask=mask, scale=scale)
            if mask is not None:  # a query that sees no key of this span must get no share from it
                blind = part.visible.view(torch.uint8)[..., keys].amax(-1) == 0
                out.masked_fill_(blind[..., None], 0)
                log_sum.masked_fill_(blind, -math.inf)
            outputs.append(out)
            log_sums.append(log_sum)
    stacked = torch.stack(log_sums)
    shares = stacked.softmax(0)[..., None]
    return (torch.stack(outputs) * shares).sum(0).to(outputs[0].dtype), stacked.logsumexp(0)


def _as_parts(tensors: Sequence[Tensor]) -> list[SoftmaxPart]:
    size = len(SoftmaxPart._fields)
    return [SoftmaxPart(*tensors[start : start + size]) for start in range(0, len(tensors), size)]


def _joined_by_scores(scale: float, *tensors: Tensor) -> Tensor:
    parts = _as_parts(tensors)
    scores = [(widen(q) @ widen(k).mT * scale).where(visible, -math.inf) for q, k, _, visible in parts]
    return weigh(torch.cat(scores, 3), torch.cat([part.v for part in parts], 2))


class _Joined(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, scale: float, *tensors: Tensor) -> Tensor:
        out, log_sum = _joined_forward(_as_parts(tensors), scale)
        ctx.save_for_backward(out, log_sum, *tensors)
        ctx.scale = scale
        return out

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        out, log_sum, *tensors = ctx.saved_tensors
        kernel = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward
        with torch.autocast("cpu", enabled=False):
            if _needs_autograd(gradient):
                return None, *_autograd_gradients(partial(_joined_by_scores, ctx.scale), tensors, gradient)
            gradient = gradient.contiguous()
            gradients: list[Tensor | None] = []
            for part in _as_parts(tensors):
                by_span = []
                for keys, mask in _spans(part):
                    q, k, v = part.q, part.k[:, :, keys], part.v[:, :, keys]
                    by_span.append(kernel(gradient, q, k, v, out, log_sum, 0.0, False, attn_mask=mask, scale=ctx.scale))
                grad_q, grad_k, grad_v = zip(*by_span, strict=True)
                gradients += [torch.stack(grad_q).sum(0), torch.cat(grad_k, 2), torch.cat(grad_v, 2), None]
        return None, *gradients


def attend_learned(q: Tensor, k: Tensor, v: Tensor, line: Tensor, scale: float) -> Tensor:
    """Attend with reversed queries under the bias in a tile's line, for which the kernel has no gradient.

    The backward pass is written out here, in blocks that fit a core's cache. The gradient of the bias at one distance
    is the sum of the scores' gradients along one diagonal, and is added up in a fixed order.
    """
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
            if _needs_autograd(gradient):
                return *_autograd_gradients(partial(_biased_by_scores, ctx.scale), [q, k, v, line], gradient), None
            blocks = _Blocks(widen(q), widen(k), widen(v), line, ctx.scale)
            grad_out, out = widen(gradient), widen(out)
            together = torch.get_num_threads()  # one head per thread
            for row, head in product(range(len(out)), range(0, out.shape[1], together)):
                heads = slice(head, head + together)
                blocks.add_heads(row, heads, grad_out[row, heads].contiguous(), out[row, heads], log_sum[row, heads])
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

    def add_heads(self, row: int, heads: slice, grad_out: Tensor, out: Tensor, log_sum: Tensor) -> None:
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


def _biased_by_scores(scale: float, q: Tensor, k: Tensor, v: Tensor, line: Tensor) -> Tensor:
    return weigh(widen(q) @ widen(k).mT * scale + as_matrix(line, k.shape[2]), v)


def _needs_autograd(gradient: Tensor) -> bool:
    """Whether a backward pass is for a second derivative or a batch of gradients, which no fused kernel serves."""
    return torch.is_grad_enabled() or is_legacy_batchedtensor(gradient) or is_batchedtensor(gradient)


def _autograd_gradients(attend: Callable[..., Tensor], inputs: list[Tensor], gradient: Tensor) -> list[Tensor | None]:
    """Compute a kernel's gradients through `attend`, which gives its output from scores that are written out."""
    recorded = torch.is_grad_enabled()
    with torch.enable_grad():
        inputs = [x.view_as(x) for x in inputs]  # so that one tensor given twice counts as two
        out = attend(*inputs)
    found = iter(torch.autograd.grad(out, [x for x in inputs if x.requires_grad], gradient, create_graph=recorded))
    return [next(found) if x.requires_grad else None for x in inputs]
