"""Turns a plan into FlexAttention's block mask, and a layer's biases into its `score_mod`."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial, reduce
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from lengthgen.attention.encoding import PairFunction
from lengthgen.attention.hooks import Hooks
from lengthgen.attention.plan import AttentionPlan
from lengthgen.attention.tile import Tile, Tokens
from lengthgen.devices import send

if TYPE_CHECKING:
    from torch.nn.attention.flex_attention import BlockMask

BLOCK = 128
_FAR = 2**62


def block_mask(plan: AttentionPlan, batch: int) -> "BlockMask":
    """List for each block of queries the blocks of keys that it sees in part, and those that it sees whole."""
    from torch.nn.attention.flex_attention import BlockMask, noop_mask  # FlexAttention takes a second to import

    needed, whole = _classify_blocks(plan)
    lists: dict[str, Tensor] = {}
    for prefix, blocks in (("", needed & ~whole), ("full_", whole)):
        blocks = blocks.expand(batch, -1, -1)[:, None].int()
        for side, seen in (("kv", blocks), ("q", blocks.mT)):
            lists[f"{prefix}{side}_num_blocks"] = seen.sum(-1)
            lists[f"{prefix}{side}_indices"] = seen.argsort(dim=-1, descending=True, stable=True)
    sent: dict[str, Any] = {name: send(x.int().contiguous(), plan.keys.index.device) for name, x in lists.items()}
    mask_mod = noop_mask if plan.needs_no_mask and not plan.pattern.causal else _mask_mod(plan, batch)
    lengths = len(plan.queries), len(plan.keys)
    return BlockMask(seq_lengths=lengths, BLOCK_SIZE=(BLOCK, BLOCK), mask_mod=mask_mod, **sent)


def _bounds(plan: AttentionPlan, queries: Tokens) -> tuple[Tensor, Tensor]:
    """The first and the last index that each query sees, sinks apart."""
    index = queries.index
    first = plan.pattern.earliest(index)
    last = index if plan.pattern.causal else plan.pattern.latest(index)
    return (
        torch.full_like(index, -1) if first is None else first,
        torch.full_like(index, _FAR) if last is None else last,
    )


def _mask_mod(plan: AttentionPlan, batch: int) -> PairFunction:
    """Return what says whether one real query sees one key. FlexAttention gives zeros to a query that sees none."""
    if plan.needs_no_mask and not plan.offset:
        return lambda b, h, i, j: j <= i
    keys = plan.keys
    sinks = keys.index.new_full((), plan.pattern.sinks)  # a number would be compiled into the kernel
    first, last = (_for_each_row(bound, batch) for bound in _bounds(plan, plan.queries))
    key_index = _for_each_row(keys.index, batch)
    document = torch.zeros_like(keys.index) if keys.document is None else keys.document
    query_document = _for_each_row(document[:, plan.offset :], batch)
    if keys.real is not None:  # padding is hidden as a document that no query has
        document = document.where(keys.real, -1)
    key_document = _for_each_row(document, batch)

    def visible(b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
        index = key_index[b, j]
        in_range = (index <= last[b, i]) & ((index >= first[b, i]) | (index < sinks))
        return (key_document[b, j] == query_document[b, i]) & in_range

    return visible


def _classify_blocks(plan: AttentionPlan) -> tuple[Tensor, Tensor]:
    """Say of (b, query blocks, key blocks) where some pair may be visible, and where every real query sees all keys.

    The host works this out from the extremes of each block, without looking at each pair.
    """
    keys = plan.host
    queries = keys[plan.offset :]
    first, last = _bounds(plan, queries)
    min_first, max_first = _extremes(first, queries, new_axis=2)
    min_last, max_last = _extremes(last, queries, new_axis=2)
    min_key, max_key = _extremes(keys.index, keys, new_axis=1)
    real = torch.ones_like(keys.index, dtype=torch.bool) if keys.real is None else keys.real
    needed = (min_key <= max_last) & ((max_key >= min_first) | (min_key < plan.pattern.sinks))
    whole = (max_key <= min_last) & (min_key >= max_first) & _in_blocks(real, False).all(-1)[:, None]
    if keys.document is not None and queries.document is not None:
        min_query_document, max_query_document = _extremes(queries.document, queries, new_axis=2)
        min_key_document, max_key_document = _extremes(keys.document, keys, new_axis=1)
        needed = needed & (min_query_document <= max_key_document) & (min_key_document <= max_query_document)
        whole = whole & (min_query_document == max_key_document) & (min_key_document == max_query_document)
    return needed, whole & needed


def _extremes(values: Tensor, tokens: Tokens, new_axis: int) -> tuple[Tensor, Tensor]:
    """The least and the greatest value among the real tokens of each block, with an axis for the other side."""

    def blocks(filler: int) -> Tensor:
        return _in_blocks(values if tokens.real is None else values.where(tokens.real, filler), filler)

    return blocks(_FAR).amin(-1).unsqueeze(new_axis), blocks(-_FAR).amax(-1).unsqueeze(new_axis)


def _in_blocks(values: Tensor, filler: int) -> Tensor:
    return pad(values, (0, -values.shape[1] % BLOCK), value=filler).unflatten(1, (-1, BLOCK))


def _for_each_row(x: Tensor, batch: int) -> Tensor:
    """Repeat a row that the whole batch shares, since the kernel indexes by row and does not broadcast."""
    return x.expand(batch, *x.shape[1:]).contiguous()


def score_mod(q: Tensor, hooks: Hooks, plan: AttentionPlan, tile: Tile) -> Callable[..., Tensor] | None:
    """Return what adds every bias to one score, or None if there is no bias."""
    if not hooks.changes_scores:
        return None
    for_each_row = partial(_for_each_row, batch=len(q))
    tile = replace(tile, queries=tile.queries.map(for_each_row), keys=tile.keys.map(for_each_row))
    biases = [part.pointwise_bias(tile) for part in hooks.pair_biases]
    if hooks.distance_biases:
        biases.append(_table_lookup(q, hooks, plan, tile))

    def add_biases(score: Tensor, b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
        for bias in biases:
            score = score + bias(b, h, i, j)
        return score

    return add_biases


def table_size(plan: AttentionPlan) -> int:
    """A bound above the distance of any two tokens. Where IDs vary, it is a power of two, so that few sizes occur."""
    if plan.consecutive_ids:
        return len(plan.keys)
    return plan.shared("table size", lambda: 1 << int(plan.host.id.max() - plan.host.id.min()).bit_length())


def _table_lookup(q: Tensor, hooks: Hooks, plan: AttentionPlan, tile: Tile) -> PairFunction:
    """Add up the biases by distance in one table, and return what reads it."""
    size = table_size(plan)
    table = reduce(torch.add, (hooks.bias_table(part, size, q) for part in hooks.distance_biases))
    if hooks.causal:  # a negative distance has the bias of its absolute value
        table = torch.cat([table[:, 1:].flip(1), table], 1)
    table = table.expand(q.shape[1], -1).contiguous()
    shift = size - 1 + plan.offset if plan.consecutive_ids else size - 1
    # A tensor, since the compiler would make one kernel for each value of a number.
    origin = torch.full((), shift, dtype=torch.int32, device=q.device)
    if plan.consecutive_ids:
        return lambda b, h, i, j: table[h, i - j + origin]
    query_id, key_id = tile.queries.id, tile.keys.id
    return lambda b, h, i, j: table[h, query_id[b, i] - key_id[b, j] + origin]
