"""A fixed few offsets of IDs: the pattern of a scratchpad that is laid out on a grid."""

from typing import Any, Self

from pydantic import model_validator
from torch import Tensor

from lengthgen.attention import Candidates, Pattern, Tile, Tokens
from lengthgen.attention.stencil import ANY, Offsets, by_fixed_levels, find_offset, require_levels
from lengthgen.config.spec import Natural, Spec
from lengthgen.errors import InputError
from lengthgen.patterns.id_lookup import FEW_QUERIES, IdTable, drop_if_wide, search_sorted


class StencilPattern(Pattern):
    """The first `sinks` tokens, and earlier tokens whose ID lies at a listed offset from the query's."""

    class Config(Spec):
        offsets: Offsets = [[-1], [0]]
        """The visible offsets. Each is a key's ID minus the query's ID, with a number or "any" for each level."""
        sinks: Natural = 1
        """First tokens that are always visible, whatever their IDs."""

        @model_validator(mode="after")
        def _leave_a_key(self) -> Self:
            if not self.sinks and not any(set(offset) <= {0, ANY} for offset in self.offsets):
                raise InputError("without sinks a query might see no key, so list its own offset, 0", "offsets")
            return self

    two_sided = True

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.sinks = config.sinks
        self._groups = by_fixed_levels(config.offsets)

    @property
    def behind(self) -> int:
        """How far below the query's ID a key's may lie, where IDs have one level."""
        return max(0, *(-step for (step,) in self.config.offsets))

    def allows(self, tile: Tile) -> Tensor:
        return find_offset(self.config.offsets, (-tile.offsets).unbind(-1)) < len(self.config.offsets)

    def candidates(self, queries: Tokens, keys: Tokens, memory: dict[str, Any] | None) -> Candidates | None:
        require_levels(self.config.offsets, keys.ids.shape[-1])
        if memory is not None and len(queries) <= FEW_QUERIES:
            if "table" not in memory:
                memory["table"] = IdTable(len(keys.ids), self.sinks, self._groups)
            return memory["table"].search(queries, keys)
        return drop_if_wide(search_sorted(queries, keys, self._groups, self.sinks), keys)
