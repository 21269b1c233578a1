"""Computes one layer's attention under a plan, outside any compiled graph."""

from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from lengthgen.attention.arguments import check_consecutive, reads_ids
from lengthgen.attention.backends import empty_output, run_backend
from lengthgen.attention.backends.tiled.tiles import Tiling
from lengthgen.attention.cache import Cache
from lengthgen.attention.documents import attend_by_document
from lengthgen.attention.encoding import Encoding, parts_of
from lengthgen.attention.hooks import Hooks, Observer, take_notes
from lengthgen.attention.pattern import Pattern
from lengthgen.attention.plan import AttentionPlan
from lengthgen.attention.positions import plan_attention
from lengthgen.attention.precision import autocasts, cast_for_autocast
from lengthgen.attention.tile import Tokens
from lengthgen.attention.weighting import Weighting
from lengthgen.config.registry import built_in_kind


def plan_call(
    k: Tensor,
    encoding: Encoding | None,
    pattern: Pattern,
    causal: bool,
    cache: Cache | None = None,
    **positions: Any,
) -> AttentionPlan:
    """Make the plan for one call of `attend`. `positions` are its IDs, its padding and its documents."""
    pattern, size = pattern if causal else pattern.without_causality(), (k.shape[0], k.shape[2])
    if not all(size):  # nothing is computed, so the positions are not checked
        return plan_attention(pattern, size, k.device)
    plan = plan_attention(pattern, size, k.device, last=None if cache is None else cache.last, **positions)
    if positions["ids"] is not None and pattern.needs_consecutive_ids and reads_ids(encoding):
        check_consecutive(plan, cache)
    return plan


def attend_eagerly(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    encoding: Encoding | None,
    plan: AttentionPlan,
    *,
    scale: float | Tensor | None = None,
    cache: Cache | None = None,
    hidden: Tensor | None = None,
    weighting: Weighting | None = None,
    layer: int = 0,
    observer: Observer | None = None,
    zero_padding: bool = True,
    backend: str = "auto",
    tiling: Tiling | None = None,
) -> Tensor:
    """Compute one layer's attention under the batch's plan. The arguments not listed here are those of `attend`.

    Args:
        plan: Covers the tokens of `k`, which with a cache are the new ones alone.
        observer: Is shown every tile's final scores.
        zero_padding: False is for callers whose padding is zero already, and who never read its output.
        backend: As for `run_backend`.
        tiling: As for `run_backend`.
    """
    q, k, v = cast_for_autocast(q, k, v)
    parts = parts_of(encoding, weighting)
    if k.shape[0] == 0 or k.shape[2] == 0:
        return empty_output(q, k, v, parts, *([] if hidden is None else [hidden]))
    if plan.is_packed and not all(_stays_in_its_document(part, plan) for part in parts):
        options: dict[str, Any] = {"scale": scale, "observer": observer, "backend": backend, "tiling": tiling}
        options |= {"weighting": weighting, "layer": layer}
        extras = {"hidden": hidden} if hidden is not None and hidden.shape[:2] == (len(k), k.shape[2]) else {}
        out = attend_by_document(
            q,
            k,
            v,
            extras,
            plan,
            lambda q, k, v, more, own: attend_eagerly(q, k, v, encoding, own, hidden=more.get("hidden"), **options),
        )
        return plan.zero_padding(out) if zero_padding else out

    # Autocast would round positions and biases to 16 bits.
    with torch.autocast(q.device.type, enabled=False) if autocasts(q) else nullcontext():
        new = plan.keys
        notes = take_notes(parts, hidden, k.shape[0], new, {} if cache is None else cache.last_notes(parts))
        if zero_padding:  # masking alone would let a NaN in the padding through
            q, k, v = map(plan.zero_padding, (q, k, v))
        full = plan
        if cache is not None:
            k, v, keys = cache.extend(k.transpose(1, 2), v.transpose(1, 2), Tokens(new.index, new.ids, new.real, notes))
            k, v, notes, full = k.transpose(1, 2), v.transpose(1, 2), keys.notes, plan.with_past(keys, cache)
        hooks = Hooks(parts, q.shape[-1] ** -0.5 if scale is None else scale, notes, observer, plan.pattern, layer)
        out = run_backend(q, k, v, hooks, full.for_queries(q.shape[2]), name=backend, tiling=tiling)
        if cache is not None:
            cache.evict(plan.pattern, full.keys)
        return plan.zero_padding(out) if zero_padding else out


def _stays_in_its_document(part: Encoding, plan: AttentionPlan) -> bool:
    """Whether an encoding is known to give the pairs of one document what they would get in a row of their own."""
    if part.uses("note") and not plan.static:  # a running sum needs documents side by side, as training packs them
        return False
    return not part.acts_in_attention() or (built_in_kind(part) is not None and not part._reads_row)
