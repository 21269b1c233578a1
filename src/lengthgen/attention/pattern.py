"""The rules that say which keys a query may see."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

from torch import Tensor

from lengthgen.attention.tile import Tile, Tokens
from lengthgen.spec import Spec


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

    def __init__(self, config: Spec) -> None:
        self.config = config

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.config})"

    def earliest(self, index: Tensor) -> Tensor | None:
        """The first index that each query may see, sinks apart. It must not fall as `index` rises.

        Keys before it are skipped, and dropped from the cache. None sets no limit.
        """
        return None

    def allows(self, tile: Tile) -> Tensor | None:
        """The pairs to keep, causality and sinks apart, as (b, queries, keys). None keeps all."""
        earliest = self.earliest(tile.queries.index)
        return None if earliest is None else tile.keys.index[:, None, :] >= earliest[:, :, None]

    def regions(self, tile: Tile) -> list[Region]:
        """Parts of the tile whose distances are remapped. All share one softmax."""
        return []

    def candidates(self, queries: Tokens, keys: Tokens, memory: dict[str, Any] | None) -> Candidates | None:
        """Look keys up for each query, where they do not lie in one range. `memory` lives in the cache."""
        return None

    def visible(self, tile: Tile) -> Tensor:
        """The pairs that are visible under causality, the pattern, its sinks and padding, as (b, queries, keys)."""
        visible = tile.keys.index[:, None, :] <= tile.queries.index[:, :, None]
        if (allowed := self.allows(tile)) is not None:
            visible = visible & (allowed | tile.is_sink if self.sinks else allowed)
        if tile.keys.real is not None:
            visible = visible & tile.keys.real[:, None, :]
        return visible


class CausalPattern(Pattern):
    """Shows a query every earlier token, and itself."""

    full = True


def softmax_mask(pattern: Pattern, tile: Tile, listed: Tensor | None = None) -> Tensor:
    """The pairs of a tile that enter the softmax, as (b, 1, queries, keys). `listed` hides further keys.

    A padding query sees every key, since an empty softmax would be NaN. Nobody reads its output.
    """
    visible = pattern.visible(tile) if listed is None else pattern.visible(tile) & listed
    return (visible if tile.queries.real is None else visible | ~tile.queries.real[:, :, None])[:, None]
