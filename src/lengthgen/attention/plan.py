"""All that attention can work out from a batch alone, before any layer has run."""

from collections.abc import Callable, Hashable
from functools import cached_property
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from lengthgen.attention.cache import Cache
from lengthgen.attention.pattern import Candidates, Pattern
from lengthgen.attention.tile import Tile, Tokens
from lengthgen.errors import InputError

T = TypeVar("T")


class AttentionPlan:
    """Holds the positions of one batch under one pattern, and all that follows from them.

    It is built once a batch by `plan_attention`, and every layer with that pattern is given the same one. What a layer
    derives from it is kept, so later layers find their tiles and masks ready. The queries are the last of the keys.
    """

    def __init__(self, pattern: Pattern, keys: Tokens, queries: int, cache: Cache | None = None) -> None:
        self.pattern, self.keys, self._cache = pattern, keys, cache
        self.offset = len(keys) - queries
        """The slot of the first query among the keys."""
        self.queries = keys[self.offset :] if self.offset else keys
        self._shared: dict[Hashable, Any] = {}

    def shared(self, key: Hashable, make: Callable[[], T]) -> T:
        """Return what `make` gives, calling it only for the first layer that asks for `key`."""
        if key not in self._shared:
            self._shared[key] = make()
        return self._shared[key]

    def for_queries(self, count: int) -> "AttentionPlan":
        """The plan in which only the last `count` tokens are queries."""
        if count == len(self.queries):
            return self
        return self.shared(("queries", count), lambda: AttentionPlan(self.pattern, self.keys, count, self._cache))

    def with_past(self, keys: Tokens, cache: Cache) -> "AttentionPlan":
        """The plan whose keys are all those in `cache`. Every layer's cache holds the same tokens."""
        positions = Tokens(keys.index, keys.ids, keys.real)
        return self.shared("past", lambda: AttentionPlan(self.pattern, positions, len(self.queries), cache))

    @cached_property
    def whole(self) -> Tile:
        """All queries and keys as one tile."""
        if self._cache is None:
            length: Tensor | None = self.keys.index[:, -1] + 1
        else:
            length = None if self._cache.length is None else self.keys.index.new_full((1,), self._cache.length)
        return Tile(self.queries, self.keys, self.pattern.sinks, length)

    @cached_property
    def causality_hides_padding(self) -> bool:
        """Whether all padding lies on the right, where no real query can see it."""
        real = self.keys.real
        return real is None or bool((real[:, 1:] <= real[:, :-1]).all())

    @cached_property
    def consecutive_ids(self) -> bool:
        """Whether the distance between any two real tokens is the distance between their slots."""
        steps, real = self.keys.id.diff(dim=1) == 1, self.keys.real
        return self.causality_hides_padding and bool((steps if real is None else steps | ~real[:, 1:]).all())

    @cached_property
    def first_slots(self) -> np.ndarray | None:
        """The first slot that each query needs in any row of the batch, sinks apart. None if all need slot 0."""
        queries, index = self.queries, self.keys.index
        if (earliest := self.pattern.earliest(queries.index)) is None:
            return None
        firsts = torch.searchsorted(index.contiguous(), earliest.expand(len(index), -1).contiguous())
        if queries.real is not None:
            firsts = firsts.where(queries.real, torch.arange(self.offset, len(self.keys), device=firsts.device))
        return firsts.amin(0).cpu().numpy()

    @cached_property
    def sink_slots(self) -> Tensor | None:
        """The slots that hold a sink in any row of the batch. None if the pattern has no sinks."""
        if not self.pattern.sinks:
            return None
        sink = self.keys.index < self.pattern.sinks
        return (sink if self.keys.real is None else sink & self.keys.real).any(0).nonzero()[:, 0]

    @cached_property
    def candidates(self) -> Candidates | None:
        """A short list of keys for each query, if the pattern looks its keys up."""
        return self.pattern.candidates(self.queries, self.keys, None if self._cache is None else self._cache.memory)

    def zero_padding(self, x: Tensor) -> Tensor:
        """Set the padding to zero in (batch, heads, n, dim) values of the last n tokens."""
        if (real := self.keys.real) is None:
            return x
        x = x.transpose(1, 2)
        batch, count = x.shape[:2]
        # By index: `where` is several times slower on a CPU.
        rows = self.shared(
            ("padding", batch, count),
            lambda: (~real[:, len(self.keys) - count :]).expand(batch, -1).flatten().nonzero()[:, 0],
        )
        return x.flatten(0, 1).index_fill(0, rows, 0).view_as(x).transpose(1, 2)


def plan_attention(
    pattern: Pattern,
    size: tuple[int, int],
    device: torch.device,
    *,
    ids: Tensor | None = None,
    padding: Tensor | None = None,
    last: Tokens | None = None,
    dropped: Tensor | None = None,
) -> AttentionPlan:
    """Give each token of a batch its index and its IDs, and return the plan that holds them.

    Args:
        size: The rows of the batch, and the tokens in each.
        ids: As for `attend`.
        padding: As for `attend`.
        last: The newest token of a cache, which these tokens follow.
        dropped: (b, 1), the real tokens before the first one, where a caller's own cache has let some go.
    """
    real = None if padding is None else _per_token("padding", padding, size, (2,)).to(device).bool()
    if real is not None and real.all():
        real = None
    slots = torch.arange(size[1], device=device).unsqueeze(0)
    index = slots if real is None else real.cumsum(1) - 1
    if last is not None:
        index = (index + last.index).add_(1)
    elif dropped is not None:
        index = index + dropped
    if ids is None:
        counted = index if real is None else index.clamp(min=0)  # padding on the left has the index -1
        return AttentionPlan(pattern, Tokens(index, counted.unsqueeze(-1), real), size[1])
    ids = _per_token("ids", ids, size, (2, 3)).to(device).long()
    ids = ids if ids.ndim == 3 else ids[..., None]
    if real is not None:
        # Padding borrows a real neighbour's ID, so whatever it was given cannot overflow a hook.
        source = slots.where(real, real.int().argmax(1, keepdim=True)).cummax(1).values
        ids = ids.take_along_dim(source[..., None], 1)
        if last is not None:
            ids = ids.where(real.any(1)[:, None, None], last.ids)
    return AttentionPlan(pattern, Tokens(index, ids, real), size[1])


def _per_token(name: str, values: Tensor, size: tuple[int, int], ranks: tuple[int, ...]) -> Tensor:
    """Check that `values` has an integer or a boolean for each token, and give it a batch axis."""
    if not isinstance(values, Tensor) or values.is_floating_point():
        found = values.dtype if isinstance(values, Tensor) else type(values).__name__
        raise InputError(f"{name} must be a tensor of integers or booleans, not {found}")
    if values.ndim == 1:
        values = values[None]
    if values.ndim not in ranks or values.shape[0] not in (1, size[0]) or values.shape[1] != size[1]:
        raise InputError(
            f"{name} must be (batch, key tokens) = {size}, not {tuple(values.shape)}. "
            "With a cache it covers the new tokens alone."
        )
    return values
