"""Checks the arguments of `attend`."""

from typing import get_args

import torch
from torch import Tensor

from lengthgen.attention.backends import BackendName
from lengthgen.attention.cache import Cache
from lengthgen.attention.encoding import Encoding, parts_of
from lengthgen.attention.pattern import Pattern
from lengthgen.attention.plan import AttentionPlan
from lengthgen.attention.weighting import Weighting
from lengthgen.config.registry import built_in_kind
from lengthgen.errors import InputError, suggest

_BACKENDS = get_args(BackendName)


def check_kinds(encoding: object, pattern: object, cache: object, weighting: object) -> None:
    for name, value, kind, maker in (
        ("encoding", encoding, Encoding, "encoding"),
        ("pattern", pattern, Pattern, "pattern"),
        ("cache", cache, Cache, "Cache"),
        ("weighting", weighting, Weighting, "weighting"),
    ):
        if value is not None and not isinstance(value, kind):
            raise InputError(f"{name} must come from lengthgen.{maker}(...), not be a {type(value).__name__}")


def check_options(
    parts: list[Encoding], cache: Cache | None, documents: Tensor | None, causal: bool, backend: str
) -> None:
    """Refuse options that do not exist, or that cannot hold together."""
    if backend not in _BACKENDS:
        raise InputError(f'unknown backend "{backend}". {suggest(str(backend), _BACKENDS)}')
    if not isinstance(causal, bool):
        raise InputError(f"causal must be True or False, not {causal!r}")
    if cache is not None and documents is not None:
        raise InputError("a cache holds one document a row, so it cannot be used with documents")
    if cache is not None and not causal:
        raise InputError("a cache cannot be used with causal=False, where new tokens would change earlier outputs")
    for part in [] if causal else parts:
        if part.uses("two_sided_bias") and not part._has_form("two_sided_bias", "bias"):
            raise InputError(f"{type(part).__name__} overrides bias, so causal=False needs its own two_sided_bias too")
        if part.acts_in_attention() and not part.two_sided:
            kind, family = built_in_kind(part), "weighting" if isinstance(part, Weighting) else "encoding"
            raise InputError(
                f'the {family} "{kind or type(part).__name__}" has no two-sided form, so it cannot be used with '
                "causal=False" + ("" if kind else ". If its hooks hold for later keys too, set two_sided = True in it.")
            )


def reads_ids(encoding: Encoding | None) -> bool:
    return any(part.uses(hook) for part in parts_of(encoding) for hook in ("transform", "bias", "pair_bias", "rescore"))


def check_consecutive(plan: AttentionPlan, cache: Cache | None) -> None:
    """Refuse IDs that skip or repeat, once the pattern moves its sinks by counting tokens."""
    new, last, memory = plan.keys, None if cache is None else cache.last, {} if cache is None else cache.memory
    ahead = new.ids - new.index[..., None]
    real = torch.ones_like(new.index, dtype=torch.bool) if new.real is None else new.real
    wanted = ahead.take_along_dim(real.int().argmax(1)[:, None, None], 1)
    if new.document is not None:  # each document has its own start
        starts = ahead.where(real[..., None], torch.iinfo(ahead.dtype).min)
        slots = new.document[..., None].expand_as(starts)
        wanted = starts.scatter_reduce(1, slots, starts, "amax", include_self=False).gather(1, slots)
    if last is not None:
        wanted = (last.ids - last.index[..., None]).where(last.index[..., None] >= 0, wanted)
    memory["ids_skip"] = memory.get("ids_skip") or bool(((ahead != wanted) & real[..., None]).any())
    if memory["ids_skip"] and plan.pattern.regions(plan.whole):
        raise InputError("a window's sinks are moved next to it by counting tokens, so ids must rise by 1 a token")


def check_tensors(q: Tensor, k: Tensor, v: Tensor, encoding: Encoding | None) -> None:
    if not q.ndim == k.ndim == v.ndim == 4:
        fault = "q, k and v must be (batch, heads, tokens, head_dim)"
    elif k.shape[:3] != v.shape[:3] or q.shape[0] != k.shape[0] or q.shape[3] != k.shape[3]:
        fault = "k and v must agree in batch, heads and tokens, and q and k in batch and head_dim"
    elif k.shape[1] == 0 or q.shape[1] % k.shape[1]:
        fault = "the query heads must be a multiple of the key heads"
    elif q.shape[3] == 0:
        fault = "q and k have no channels"
    elif q.shape[2] > k.shape[2]:
        fault = "there are more queries than keys"
    elif not (q.dtype == k.dtype == v.dtype and q.is_floating_point()):
        fault = f"q, k and v must share one floating-point dtype, not {q.dtype}, {k.dtype} and {v.dtype}"
    elif encoding is not None and (encoding.shape.heads, encoding.shape.head_dim) != (q.shape[1], q.shape[3]):
        fault = f"the encoding was built for {encoding.shape.heads} heads of {encoding.shape.head_dim}"
    else:
        return
    raise InputError(f"{fault}; got q {tuple(q.shape)}, k {tuple(k.shape)}, v {tuple(v.shape)}")
