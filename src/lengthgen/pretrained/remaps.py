"""Patterns that show RoPE only distances that it was trained on."""

from dataclasses import replace

import torch
from torch import Tensor

from lengthgen.attention import Pattern, Region, Tile


def _beyond(tile: Tile, near: int, query_ids: Tensor, key_ids: Tensor) -> list[Region]:
    """The pairs at least `near` apart, under other IDs."""
    if (tile.queries.index[:, -1] - tile.keys.index[:, 0]).max() < near:
        return []
    covers = tile.keys.index[:, None, :] <= (tile.queries.index - near)[:, :, None]
    queries, keys = replace(tile.queries, ids=query_ids), replace(tile.keys, ids=key_ids)
    return [Region(replace(tile, queries=queries, keys=keys), covers)]


class CappedPattern(Pattern):
    """Caps every distance at `cap`, as ReRoPE does (Su, 2023)."""

    def __init__(self, cap: int) -> None:
        super().__init__(Pattern.Config())
        self.cap = cap

    def regions(self, tile: Tile) -> list[Region]:
        return _beyond(tile, self.cap, torch.full_like(tile.queries.ids, self.cap), torch.zeros_like(tile.keys.ids))


class CappedWindowPattern(CappedPattern):
    """LM-Infinite (Han et al., arXiv 2308.16137): the first tokens and a window, at distances up to its size."""

    def __init__(self, size: int, sinks: int) -> None:
        super().__init__(size)
        self.sinks = sinks

    def earliest(self, index: Tensor) -> Tensor:
        return index - (self.cap - 1)


class GroupedPattern(Pattern):
    """Self-Extend (Jin et al., arXiv 2401.01325): past the window, a group of tokens shares one position."""

    def __init__(self, window: int, group: int) -> None:
        super().__init__(Pattern.Config())
        self.window, self.group = window, group

    def regions(self, tile: Tile) -> list[Region]:
        shift = self.window - self.window // self.group
        return _beyond(tile, self.window, tile.queries.ids // self.group + shift, tile.keys.ids // self.group)


class SlidingLayerPattern(Pattern):
    """Narrows a pattern to a layer's own sliding window, which hides the sinks too."""

    def __init__(self, inner: Pattern, size: int) -> None:
        super().__init__(inner.config)
        self.inner, self.size, self.sinks = inner, size, inner.sinks

    def earliest(self, index: Tensor) -> Tensor:
        own, inner = index - (self.size - 1), self.inner.earliest(index)
        return own if inner is None else own.maximum(inner)

    def regions(self, tile: Tile) -> list[Region]:
        return self.inner.regions(tile)

    def visible(self, tile: Tile) -> Tensor:
        return self.inner.visible(tile) & (tile.keys.index[:, None, :] > (tile.queries.index - self.size)[:, :, None])
