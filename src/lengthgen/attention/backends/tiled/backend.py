"""Runs one call of attention tile by tile."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from lengthgen.attention.backends.tiled.allocation import allocate, release_holes
from lengthgen.attention.backends.tiled.kernels import with_adjacent_channels
from lengthgen.attention.backends.tiled.scoring import TileScorer
from lengthgen.attention.backends.tiled.slices import SliceReader, put, select
from lengthgen.attention.backends.tiled.tiles import (
    PlannedTile,
    RowLimits,
    Tiling,
    gathered_tiles,
    ranged_tiles,
    widest_range,
)
from lengthgen.attention.documents import attend_by_document
from lengthgen.attention.hooks import Hooks, with_notes
from lengthgen.attention.pattern import Candidates
from lengthgen.attention.plan import AttentionPlan

_TILES_A_RELEASE = 8
_MOST_ROWS = 65_535
"""The largest batch that CUDA's attention kernels launch."""


class TiledBackend(NamedTuple):
    """Computes attention in tiles, each through the fastest kernel that its hooks allow. It serves every call."""

    tiling: Tiling
    on_cpu: bool
    """The fused kernel is PyTorch's CPU one, which takes a strided mask and has no gradient for it."""
    fuses: Callable[[Tensor, Tensor], bool]
    """Whether PyTorch has a fused kernel for these queries and values. Where it has none, it writes all scores out."""

    def suits(self, q: Tensor, hooks: Hooks, plan: AttentionPlan) -> bool:
        return True

    def refusal(self, q: Tensor, k: Tensor, v: Tensor, hooks: Hooks, plan: AttentionPlan) -> str | None:
        return None

    def attend(self, q: Tensor, k: Tensor, v: Tensor, hooks: Hooks, plan: AttentionPlan) -> Tensor:
        if plan.is_packed:
            return attend_by_document(
                q,
                k,
                v,
                hooks.notes,
                plan,
                lambda q, k, v, notes, own: self.attend(q, k, v, hooks.with_notes(notes), own),
            )
        q, k, v = map(with_adjacent_channels, (q, k, v))  # once, or every tile would copy its keys
        scorer = TileScorer(q, k, v, hooks, self.on_cpu, self._joins(q, plan))
        return TiledAttention(q, k, v, scorer, plan, self.tiling, self.fuses(q, v)).run()

    def _joins(self, q: Tensor, plan: AttentionPlan) -> bool:
        """Whether regions are better trained through the fused kernel than through scores that are written out.

        They are once those scores would make the tiles thin, since each tile turns its keys again for each region.
        """
        if not (self.on_cpu and plan.pattern.remaps):
            return False
        rows = min(q.shape[2], self.tiling.rows)
        return q.shape[0] * q.shape[1] * rows * widest_range(plan, rows) > self.tiling.values


class TiledAttention:
    """Computes one call of attention, and joins the tiles' outputs."""

    def __init__(
        self, q: Tensor, k: Tensor, v: Tensor, scorer: TileScorer, plan: AttentionPlan, tiling: Tiling, fused: bool
    ) -> None:
        self.q, self.k, self.plan, self.tiling, self.fused = q, k, plan, tiling, fused
        self.scorer, self.hooks, self.on_cpu = scorer, scorer.hooks, scorer.on_cpu
        self.readers = SliceReader(q), SliceReader(k), SliceReader(v)
        self.batch, self.heads, self.count, _ = q.shape
        self.value_dim = v.shape[3]
        self.values_per_pair = self.batch * (self.heads + sum(part.values_per_pair for part in self.hooks.parts))
        """The numbers that are held for each pair of tokens, over the whole batch."""
        self._query_notes = {part: note[:, plan.offset :] for part, note in self.hooks.notes.items()}
        self._checkpoints = 0

    def run(self) -> Tensor:
        """Return the output, as (batch, heads, queries, dim)."""
        gathers = len(self.plan.keys) >= self.tiling.gather_from and not self.hooks.needs_rows
        candidates = self.plan.candidates if gathers else None
        pieces = self._ranged() if candidates is None else self._gathered(candidates)
        first = next(pieces)
        if first.shape[2] == self.count:
            return first
        # Pieces kept for a final `cat` would pin the holes that their tiles leave in the heap, one for each tile.
        shape, done = (self.batch, self.count, self.heads, self.value_dim), 0
        out = allocate(first, shape) if self.on_cpu else first.new_empty(shape)
        for piece in chain([first], pieces):
            out = put(out, slice(done, done := done + piece.shape[2]), piece.transpose(1, 2))
        return out.transpose(1, 2)

    def _ranged(self) -> Iterator[Tensor]:
        """Yield the output of each tile whose queries share one range of keys."""
        plan, hooks, scorer = self.plan, self.hooks, self.scorer
        tabulated = bool(hooks.distance_biases) and plan.consecutive_ids
        long = self.count > self.tiling.rows
        unmasked = plan.needs_no_mask and scorer.needs_no_mask(tabulated, long)
        if tabulated:
            scorer.tabulate(widest_range(plan, self.tiling.rows), self.q)
            if unmasked:
                scorer.join_tables(self.q, self.k, skip=long)
        tiles = ranged_tiles(plan, self._row_limits(unmasked), self.tiling)
        copies = hooks.transforms or self.k.shape[1] != self.heads or self.value_dim != self.q.shape[3]
        only_views = unmasked and self.on_cpu and not copies
        recompute = tiles.number > 1 and tiles.pairs * self.values_per_pair > self.tiling.kept and not only_views
        for planned in tiles.each:
            yield self._compute(scorer.attend_unmasked if unmasked else scorer.attend_masked, planned, recompute)

    def _row_limits(self, unmasked: bool) -> RowLimits:
        """Size the tiles for this layer's kernel."""
        rows, holds_no_scores = self.tiling.rows, self.scorer.holds_no_scores
        pairs: int | None = self.tiling.values // (self.batch if holds_no_scores else self.values_per_pair)
        if unmasked and self.on_cpu:
            pairs = None
            if self.count >= 12 * rows and self.scorer.reach is None:
                rows *= 3  # from 768 queries on, the fused kernel takes larger blocks, which are faster
        elif not unmasked and (holds_no_scores or self.hooks.own_products) and self.plan.first_slots is None:
            rows *= 2  # each tile rotates or reflects all earlier keys again, which costs more than larger masks waste
        elif pairs is not None and self.on_cpu and self.hooks.pair_biases and self.scorer.backward:
            pairs *= 2  # each tile writes a gradient for all its keys, which costs as much as a few rows of scores
        square = unmasked and self.fused and not self.hooks.distance_biases
        return RowLimits(rows, pairs, self.hooks.id_span(self.q.dtype), square)

    def _gathered(self, candidates: Candidates) -> Iterator[Tensor]:
        """Yield the output of each tile in which every query has its own keys."""
        channels = max(self.q.shape[3], self.value_dim)
        per_query = candidates.width * (self.values_per_pair + self.batch * self.heads * channels)
        step = max(min(self.tiling.values // per_query, _MOST_ROWS // self.batch), 1)
        tiles = gathered_tiles(self.plan, candidates, self.batch, step, self.tiling)
        recompute = tiles.number > 1 and self.count * per_query > self.tiling.kept
        for planned in tiles.each:
            out = self._compute(self.scorer.attend_masked, planned, recompute)
            yield out.reshape(self.batch, -1, self.heads, self.value_dim).transpose(1, 2)

    def _compute(self, kernel: Callable[..., Tensor], planned: PlannedTile, recompute: bool) -> Tensor:
        """Run a kernel on one tile. With `recompute`, the backward pass runs it again and nothing is kept."""
        rows, slots, (of_q, of_k, of_v) = planned.rows, planned.slots, self.readers
        annotate = partial(
            with_notes,
            of_queries={part: select(note, rows) for part, note in self._query_notes.items()},
            of_keys={part: select(note, slots) for part, note in self.hooks.notes.items()},
            layer=self.hooks.layer,
        )
        q, k, v = of_q.take(rows), of_k.take(slots), of_v.take(slots)
        if not (recompute and torch.is_grad_enabled()):
            return kernel(q, k, v, planned, annotate)
        self._checkpoints += 1
        release = self.on_cpu and self._checkpoints % _TILES_A_RELEASE == 0
        bound = partial(kernel, planned=planned, annotate=annotate)
        return checkpoint(_call_after_release, release, bound, q, k, v, use_reentrant=False)


def _call_after_release(release: bool, kernel: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
    """Call the kernel, after handing freed memory back if `release` is set. A checkpoint calls this in both passes."""
    if release:
        release_holes()
    return kernel(*inputs)
