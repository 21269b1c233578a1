"""The definition of attention: every score written out at once. The other backends are tested against it."""

from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from lengthgen.attention.documents import run_by_document
from lengthgen.attention.hooks import Hooks, is_plain, repeat_heads, whole_tile
from lengthgen.attention.pattern import Pattern, softmax_mask
from lengthgen.attention.plan import AttentionPlan
from lengthgen.attention.precision import widen_like
from lengthgen.attention.scores import attend_rows, rescore
from lengthgen.attention.tile import Tile

MOST_SCORES = 2**28


class DenseBackend(NamedTuple):
    """Computes attention in the plainest way, in memory that is quadratic in length."""

    device: str

    def suits(self, q: Tensor, hooks: Hooks, plan: AttentionPlan) -> bool:
        """Take a static training step on an accelerator, for which tiles with masks would wait to read values."""
        if not plan.static or self.device == "cpu" or is_plain(hooks, plan):
            return False
        return plan.ids_within(hooks.id_span(q.dtype))

    def refusal(self, q: Tensor, k: Tensor, v: Tensor, hooks: Hooks, plan: AttentionPlan) -> str | None:
        scores = q.shape[:3].numel() * k.shape[2]
        if scores > MOST_SCORES:
            return f"it would hold {scores:,} scores at once, and its limit is {MOST_SCORES:,}"
        return None

    def attend(self, q: Tensor, k: Tensor, v: Tensor, hooks: Hooks, plan: AttentionPlan) -> Tensor:
        k, v = repeat_heads(k, q), repeat_heads(v, q)
        whole = whole_tile(plan, hooks)
        if plan.ids_within(hooks.id_span(q.dtype)):
            return _attend(q, k, v, hooks, plan.pattern, whole)
        # The encoding cannot take all queries in one tile, so each document, and then each query, gets its own.
        if plan.is_packed:
            return run_by_document(self.attend, q, k, v, hooks, plan)
        outputs = []
        for row in range(q.shape[2]):
            query = slice(row, row + 1)
            keys = slice(plan.offset + row + 1 if hooks.causal else None)
            tile = replace(whole, queries=whole.queries[query], keys=whole.keys[keys])
            outputs.append(_attend(q[:, :, query], k[:, :, keys], v[:, :, keys], hooks, plan.pattern, tile))
        return torch.cat(outputs, 2)


def _attend(q: Tensor, k: Tensor, v: Tensor, hooks: Hooks, pattern: Pattern, tile: Tile) -> Tensor:
    """Average the values by the weights of the visible scores."""
    visible = softmax_mask(pattern, tile)
    regions = pattern.regions(tile)
    scores = _scores(q, k, hooks, tile, None if regions else visible)
    for region in regions:
        # Keys outside the region borrow a query's ID, so that their unused scores cannot overflow a hook.
        ids = region.tile.keys.ids.where(region.covers.any(1)[..., None], region.tile.queries.ids[:, :1])
        remapped = replace(region.tile, keys=replace(region.tile.keys, ids=ids))
        scores = _scores(q, k, hooks, remapped, None).where(region.covers[:, None], scores)
    return attend_rows(scores, q, v, visible, tile, hooks)


def _scores(q: Tensor, k: Tensor, hooks: Hooks, tile: Tile, visible: Tensor | None) -> Tensor:
    """The scaled products of the transformed queries and keys, changed by each encoding in turn."""
    scores = hooks.products(*hooks.transform(q, k, tile), tile)
    for part in hooks.parts:
        if part.uses("bias"):
            distance = hooks.distances(tile)
            scores = scores + hooks.bias_at(part, distance.flatten(), q).unflatten(1, distance.shape).transpose(0, 1)
        if part.uses("pair_bias"):
            scores = scores + widen_like(part.pair_bias(tile), q)
        scores = rescore(part, scores, tile, visible, hooks)
    return scores
