"""The rules that say which keys a query may see."""

from collections.abc import Callable
from copy import copy
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import torch
from torch import Tensor

from lengthgen.attention.handles import new_handle
from lengthgen.attention.reading import holds
from lengthgen.attention.tile import Tile, Tokens
from lengthgen.config.registry import built_in_kind
from lengthgen.config.spec import Spec
from lengthgen.errors import HiddenKeyError, InputError


@dataclass
class Region:
    """Part of a tile in which the encoding is shown other IDs than the tokens' own."""

    tile: Tile
    covers: Tensor
    """Broadcasts to (b, queries, keys)."""


@dataclass
class Candidates:
    """For each query, a short list of slots that holds every key it may see, once each."""

    width: int
    """The length of the longest list."""
    slots: Callable[[slice], Tensor]
    """(b, queries, at most `width`) for a range of queries, filled up with -1."""


class Pattern:
    """Says which keys a query may see. Here that is itself and every earlier token, and subclasses narrow it."""

    class Config(Spec):
        pass

    config: Any

    sinks: int = 0
    """How many of the first tokens every query sees."""
    needs_consecutive_ids: bool = False
    """It works only with IDs that neither skip nor repeat, so a study refuses any others."""
    full: ClassVar[bool] = False
    """Nothing but causality hides a key."""
    causal: bool = True
    """No query sees a later key. It is false in the copy that `without_causality` makes."""
    two_sided: bool = False
    """It has a form in which queries see later keys too."""

    def __init__(self, config: Spec) -> None:
        self.config = config
        self._handle = _handle_of(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._handle = _handle_of(self)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.config})"

    def without_causality(self) -> Self:
        """A copy in which queries see later keys too."""
        if not self.two_sided:
            name = f'"{built_in_kind(self) or type(self).__name__}"' + " with sinks" * bool(self.sinks)
            raise InputError(f"the pattern {name} has no two-sided form, so it cannot be used with causal=False")
        pattern = copy(self)
        pattern.causal = False
        return pattern

    def uses(self, hook: str) -> bool:
        """Whether this pattern overrides the named method."""
        return getattr(type(self), hook) is not getattr(Pattern, hook)

    def earliest(self, index: Tensor) -> Tensor | None:
        """The first index that each query may see, sinks apart. It must not fall as `index` rises.

        Keys before it are skipped, and dropped from the cache. None sets no limit.
        """
        return None

    def latest(self, index: Tensor) -> Tensor | None:
        """The last index that each query may see, where the pattern is not causal. None sets no limit."""
        return None

    def allows(self, tile: Tile) -> Tensor | None:
        """The pairs to keep, as (b, queries, keys), of those that causality and `earliest` leave."""
        return None

    def regions(self, tile: Tile) -> list[Region]:
        """Parts of the tile whose distances are remapped. All share one softmax."""
        return []

    @property
    def remaps(self) -> bool:
        """Whether `regions` can return any."""
        return self.uses("regions")

    def candidates(self, queries: Tokens, keys: Tokens, memory: dict[str, Any] | None) -> Candidates | None:
        """Look keys up for each query, where they do not lie in one range. `memory` lives in the cache."""
        return None

    def visible(self, tile: Tile) -> Tensor:
        """The pairs that causality, the pattern, padding and documents leave visible, as (b, queries, keys)."""
        queries, keys = tile.queries, tile.keys
        if (latest := queries.index if self.causal else self.latest(queries.index)) is None:
            visible = keys.index.new_ones((1, len(queries), len(keys)), dtype=torch.bool)
        else:
            visible = keys.index[:, None, :] <= latest[:, :, None]
        allowed = self.allows(tile)
        if self.uses("allows") and not (
            isinstance(allowed, Tensor) and allowed.dtype == torch.bool and allowed.ndim < 4
        ):
            found = f"{allowed.dtype} {tuple(allowed.shape)}" if isinstance(allowed, Tensor) else allowed
            raise InputError(f"{type(self).__name__}.allows must return booleans (b, queries, keys), not {found}")
        if (earliest := self.earliest(queries.index)) is not None:
            recent = keys.index[:, None, :] >= earliest[:, :, None]
            allowed = recent if allowed is None else allowed & recent
        if allowed is not None:
            visible = visible & (allowed | tile.is_sink if self.sinks else allowed)
        if keys.real is not None:
            visible = visible & keys.real[:, None, :]
        if keys.document is not None and queries.document is not None:
            visible = visible & (keys.document[:, None, :] == queries.document[:, :, None])
        return visible


_FIRST_BUILT: dict[str, tuple[Pattern, Tensor]] = {}


def _handle_of(pattern: Pattern) -> Tensor:
    """Name a built-in pattern by the first one like it. That one is kept: one made for a single call is soon gone."""
    if built_in_kind(pattern) is None:
        return new_handle(pattern)
    if (key := repr(pattern)) not in _FIRST_BUILT:
        _FIRST_BUILT[key] = pattern, new_handle(pattern)
    return _FIRST_BUILT[key][1]


class CausalPattern(Pattern):
    """Shows a query every earlier token, and itself."""

    full = True
    two_sided = True


def softmax_mask(pattern: Pattern, tile: Tile, listed: Tensor | None = None) -> Tensor:
    """The pairs of a tile that enter the softmax, as (b, 1, queries, keys). `listed` hides further keys.

    A padding query sees every key, since an empty softmax would be NaN. Nobody reads its output.
    """
    visible = pattern.visible(tile) if listed is None else pattern.visible(tile) & listed
    visible = visible if tile.queries.real is None else visible | ~tile.queries.real[:, :, None]
    if built_in_kind(pattern) is None and not holds(visible.any(-1).all(), fault := "a query sees no key"):
        raise HiddenKeyError(f"under {type(pattern).__name__}, {fault}. Let each see at least its own token.")
    return visible[:, None]
