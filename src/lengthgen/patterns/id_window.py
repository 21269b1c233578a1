"""A window over IDs instead of over order: the pattern of local coupling."""

from itertools import product
from typing import Any

from torch import Tensor

from lengthgen.attention import Candidates, Pattern, Tile, Tokens
from lengthgen.config.spec import Natural, Spec
from lengthgen.patterns.id_lookup import FEW_QUERIES, IdTable, if_narrow, search_sorted

_MOST_PROBES = 256


class IdWindowPattern(Pattern):
    """The first `sinks` tokens, and earlier tokens whose ID is near the query's on every level."""

    class Config(Spec):
        behind: Natural = 0
        """How far below the query's ID a key's may lie."""
        ahead: Natural = 1
        """How far above it."""
        sinks: Natural = 1
        """First tokens that are always visible, whatever their IDs."""

    two_sided = True

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.sinks, self.behind = config.sinks, config.behind

    def allows(self, tile: Tile) -> Tensor:
        offsets = tile.offsets
        return ((offsets <= self.config.behind) & (offsets >= -self.config.ahead)).all(-1)

    def candidates(self, queries: Tokens, keys: Tokens, memory: dict[str, Any] | None) -> Candidates | None:
        steps, levels = range(-self.config.behind, self.config.ahead + 1), keys.ids.shape[-1]
        if memory is not None and len(queries) <= FEW_QUERIES and len(steps) ** levels <= _MOST_PROBES:
            if "table" not in memory:
                moves = list(product(steps, repeat=levels))
                memory["table"] = IdTable(len(keys.ids), self.sinks, {tuple(range(levels)): moves})
            return memory["table"].search(queries, keys)
        return if_narrow(search_sorted(queries, keys, steps, self.sinks, _MOST_PROBES), keys)
