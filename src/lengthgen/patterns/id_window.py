"""A window over IDs instead of over order: the pattern of local coupling."""

from itertools import product
from typing import Any

from torch import Tensor

from lengthgen.attention import Candidates, Pattern, Tile, Tokens
from lengthgen.config.spec import Natural, Spec
from lengthgen.patterns.id_lookup import FEW_QUERIES, IdTable, drop_if_wide, search_sorted

_MOST_PROBES = 256


class IdWindowPattern(Pattern):
    """The first `sinks` tokens, and earlier tokens whose ID is near the query's on every level."""

    class Config(Spec):
        behind: Natural = 0
        """How far below the query's ID a key's ID may lie."""
        ahead: Natural = 1
        """How far above the query's ID a key's ID may lie."""
        sinks: Natural = 1
        """First tokens that are always visible, whatever their IDs."""

    two_sided = True

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.sinks = config.sinks
        self.behind = config.behind

    def allows(self, tile: Tile) -> Tensor:
        offsets = tile.offsets
        return ((offsets <= self.config.behind) & (offsets >= -self.config.ahead)).all(-1)

    def candidates(self, queries: Tokens, keys: Tokens, memory: dict[str, Any] | None) -> Candidates | None:
        steps = range(-self.config.behind, self.config.ahead + 1)
        levels = keys.ids.shape[-1]
        if memory is not None and len(queries) <= FEW_QUERIES and len(steps) ** levels <= _MOST_PROBES:
            if "table" not in memory:
                moves = list(product(steps, repeat=levels))
                memory["table"] = IdTable(len(keys.ids), self.sinks, {tuple(range(levels)): moves})
            return memory["table"].search(queries, keys)
        # Levels that would need too many probes or overflow the codes are left out, which only adds candidates.
        for used in range(levels, 0, -1):
            if len(steps) ** (used - 1) <= _MOST_PROBES:
                moves = list(product([steps.start], *[steps] * (used - 1)))
                found = search_sorted(queries, keys, {tuple(range(used)): moves}, self.sinks, span=len(steps))
                if found is not None:
                    return drop_if_wide(found, keys)
        return None
