"""One softmax over several parts, each with its own queries and keys, through PyTorch's fused CPU kernel.

The kernel's backward pass needs only a query's output and the logarithm of its softmax's sum. Given those of the whole
softmax, it yields each part's exact gradient.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lengthgen.attention.backends.tiled.kernels import fit_to_kernel, gradients_by_autograd, needs_autograd, weigh
from lengthgen.attention.hooks import needs_gradient
from lengthgen.attention.precision import widen


class SoftmaxPart(NamedTuple):
    """Transformed queries and keys with their values, as (batch, heads, n, dim), and the pairs of them that count."""

    q: Tensor
    k: Tensor
    v: Tensor
    visible: Tensor


def attend_joined(parts: list[SoftmaxPart], scale: float) -> Tensor:
    """Attend to the visible keys of all parts at once. This runs on a CPU only."""
    fitted = [SoftmaxPart._make([*fit_to_kernel(q, k, v), visible]) for q, k, v, visible in parts]
    tensors = [x for part in fitted for x in part]  # autograd sees only tensors that are arguments themselves
    if needs_gradient(tensors, []):
        out = _Joined.apply(scale, *tensors)
    else:
        out, _ = _forward(fitted, scale)
    return out[..., : parts[0].v.shape[3]]


def _spans(part: SoftmaxPart) -> Iterator[tuple[slice, Tensor | None]]:
    """Yield the first keys, which all queries see and which so need no mask, and then the rest with their mask."""
    common = int(part.visible.view(torch.uint8).flatten(0, -2).amin(0).cumprod(0).sum())
    if common:
        yield slice(common), None
    if common < part.k.shape[2]:
        yield slice(common, None), part.q.new_zeros(()).where(part.visible[..., common:], -math.inf)


def _forward(parts: list[SoftmaxPart], scale: float) -> tuple[Tensor, Tensor]:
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


def _written_out(tensors: Sequence[Tensor], scale: float) -> Tensor:
    parts = _as_parts(tensors)
    scores = [(widen(q) @ widen(k).mT * scale).where(visible, -math.inf) for q, k, _, visible in parts]
    return weigh(torch.cat(scores, 3), torch.cat([part.v for part in parts], 2))


class _Joined(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, scale: float, *tensors: Tensor) -> Tensor:
        out, log_sum = _forward(_as_parts(tensors), scale)
        ctx.save_for_backward(out, log_sum, *tensors)
        ctx.scale = scale
        return out

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        out, log_sum, *tensors = ctx.saved_tensors
        kernel = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward
        with torch.autocast("cpu", enabled=False):
            if needs_autograd(gradient):
                return None, *gradients_by_autograd(lambda *given: _written_out(given, ctx.scale), tensors, gradient)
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
