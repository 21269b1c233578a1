"""Runs one call of attention as one FlexAttention kernel, which is checked before its first use."""

import warnings
from collections.abc import Callable, Hashable
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from lengthgen.attention.backends.flex.check import CHECKED_TOKENS, disagreement
from lengthgen.attention.backends.flex.mods import block_mask, score_mod, table_size
from lengthgen.attention.hooks import Hooks, is_plain, needs_gradient, whole_tile
from lengthgen.attention.pattern import name_of
from lengthgen.attention.plan import AttentionPlan
from lengthgen.errors import InputError, describe, shorten

_LEAST_CHANNELS = 16
"""The smallest head that the GPU's kernel takes. Smaller ones get channels of zeros."""
_MOST_DISTANCES = 2**22
_MOST_KERNELS = 256
"""The compiler makes one for each kind of call, and by default gives up after 8."""
_SOUND: dict[Hashable, bool] = {}
"""Whether the kernel is to be trusted, for each kind of call that has been checked."""


class FlexFault(Exception):
    """Raised when FlexAttention has failed on this kind of call, and the user has been warned."""


class FlexBackend(NamedTuple):
    """Computes attention with FlexAttention, which skips hidden blocks and reads each bias inside its kernel."""

    device: str

    def suits(self, q: Tensor, hooks: Hooks, plan: AttentionPlan) -> bool:
        """On CUDA, take what plain SDPA cannot serve. Under a cache each call has other sizes, and few queries."""
        return self.device == "cuda" and plan.cache is None and not is_plain(hooks, plan)

    def refusal(self, q: Tensor, k: Tensor, v: Tensor, hooks: Hooks, plan: AttentionPlan) -> str | None:
        if self.device not in ("cuda", "cpu"):
            return f"it does not run on {self.device}"
        if q.dtype == torch.float64:
            return "it has no kernel for float64"
        if self.device == "cpu" and needs_gradient([q, k, v, *hooks.notes.values()], hooks.parts):
            return "it has no backward pass on a CPU; use torch.no_grad()"
        return method_refusal(q, hooks, plan)

    def attend(self, q: Tensor, k: Tensor, v: Tensor, hooks: Hooks, plan: AttentionPlan) -> Tensor:
        kind = _kind_of_call(q, k, v, hooks, plan)
        if kind not in _SOUND:
            _record(kind, _find_fault(q, k, v, hooks, plan))
        if _SOUND[kind]:
            try:
                return attend_flex(q, k, v, hooks, plan, compiled_kernel(static=plan.static or self.device == "cpu"))
            except (torch._dynamo.exc.TorchDynamoException, torch._dynamo.exc.FailOnRecompileLimitHit) as error:
                _record(kind, _raised(error))
        raise FlexFault


def _kind_of_call(q: Tensor, k: Tensor, v: Tensor, hooks: Hooks, plan: AttentionPlan) -> Hashable:
    """All that makes the compiler build another kernel, the numbers of rows and tokens apart."""
    sizes = q.device, q.dtype, q.shape[1], k.shape[1], q.shape[3], v.shape[3]
    gradients = needs_gradient([q, k, v], []), needs_gradient([*hooks.notes.values()], hooks.parts)
    layout = plan.needs_no_mask, bool(hooks.distance_biases) and plan.consecutive_ids, plan.is_packed
    whole_check = k.shape[2] >= CHECKED_TOKENS  # a shorter call's check does not vouch for longer ones
    return sizes, gradients, layout, whole_check, type(plan.pattern), plan.pattern.causal, *map(type, hooks.parts)


def method_refusal(q: Tensor, hooks: Hooks, plan: AttentionPlan) -> str | None:
    """Say why FlexAttention cannot express these encodings and this pattern on any device, or return None."""
    pattern = plan.pattern
    if hooks.needs_scores:
        return "it never writes its scores out, which this encoding, this weighting or an observer needs"
    for part in hooks.pair_biases:
        if not part._has_form("pointwise_bias", "pair_bias"):
            return f'"{name_of(part)}" has no `pointwise_bias`'
    if pattern.uses("allows") or pattern.uses("visible"):
        return f'the keys of "{name_of(pattern)}" are not one range for each query'
    if pattern.remaps and (hooks.transforms or hooks.changes_scores):
        return "the pattern shows some keys at other distances than their own, as a window does its sinks"
    span = hooks.id_span(q.dtype)
    if not plan.ids_within(span):
        return f"the encoding takes queries that span at most {span:,} IDs at once"
    if hooks.distance_biases and table_size(plan) > _MOST_DISTANCES:
        return f"its table of biases would hold more than {_MOST_DISTANCES:,} distances"
    return None


def attend_flex(
    q: Tensor, k: Tensor, v: Tensor, hooks: Hooks, plan: AttentionPlan, kernel: Callable[..., Any]
) -> Tensor:
    """Compute attention with `kernel`, which takes the arguments of `flex_attention`."""
    batch = len(q)
    channels = v.shape[3]
    tile = whole_tile(plan, hooks)
    if hooks.transforms:  # a hook may treat each query head's keys in its own way
        q, k = hooks.transform(q, k.repeat_interleave(q.shape[1] // k.shape[1], 1), tile)
        v = v.repeat_interleave(q.shape[1] // v.shape[1], 1)
    add_biases = score_mod(q, hooks, plan, tile)
    mask = plan.shared(("flex", batch), lambda: block_mask(plan, batch))
    q, k, v = (pad(x, (0, _LEAST_CHANNELS - x.shape[3])) if x.shape[3] < _LEAST_CHANNELS else x for x in (q, k, v))
    out = kernel(q, k, v, add_biases, mask, scale=hooks.scale, enable_gqa=q.shape[1] != k.shape[1])
    return out if out.shape[3] == channels else out[..., :channels]


@cache
def compiled_kernel(static: bool) -> Callable[..., Any]:
    """Compile FlexAttention, for each size anew if `static`, and otherwise for all sizes once a second one is seen.

    The CPU's kernel does not compile for sizes that vary.
    """
    from torch.nn.attention.flex_attention import flex_attention

    # Two equal functions, since the compiler keeps its records by function.
    def fixed(*arguments: Any, **options: Any) -> Any:
        return flex_attention(*arguments, **options)

    def varying(*arguments: Any, **options: Any) -> Any:
        return flex_attention(*arguments, **options)

    # Without fullgraph, a failure would run the uncompiled function, whose memory is quadratic.
    kernel = torch.compile(fixed if static else varying, fullgraph=True, dynamic=False if static else None)
    kernel = torch._functorch.config.patch(donated_buffer=False)(kernel)  # or a second backward pass would raise
    return torch._dynamo.config.patch(recompile_limit=_MOST_KERNELS)(kernel)


def _find_fault(q: Tensor, k: Tensor, v: Tensor, hooks: Hooks, plan: AttentionPlan) -> str:
    """Say what is wrong with the kernel on a small call of this kind, or return ""."""
    try:
        return disagreement(partial(attend_flex, kernel=compiled_kernel(static=True)), (q, k, v), hooks, plan)
    except (InputError, torch.OutOfMemoryError):
        raise
    except Exception as error:  # the compiler raises many kinds
        return _raised(error)


def _raised(error: Exception) -> str:
    return f"it raised {shorten(describe(error), 300)}"


def _record(kind: Hashable, fault: str) -> None:
    """Note whether the kernel can be trusted with a kind of call, and warn if it cannot."""
    _SOUND[kind] = not fault
    if fault:
        message = f"FlexAttention is not used for this kind of call, and a slower backend is: {fault}"
        warnings.warn(message, stacklevel=2)
