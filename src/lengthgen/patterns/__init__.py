"""The patterns, which say what keys a query may see."""

from typing import Any

from lengthgen.attention.pattern import CausalPattern, Pattern
from lengthgen.config.registry import Registry
from lengthgen.patterns.blockwise import BlockwisePattern
from lengthgen.patterns.id_window import IdWindowPattern
from lengthgen.patterns.stencil import StencilPattern
from lengthgen.patterns.window import WindowPattern

PATTERNS: Registry[Pattern] = Registry(
    {
        "causal": CausalPattern,
        "window": WindowPattern,
        "blockwise": BlockwisePattern,
        "id-window": IdWindowPattern,
        "stencil": StencilPattern,
    },
    user_base=Pattern,
)


def pattern(kind: str | dict[str, Any] | type[Pattern], **options: Any) -> Pattern:
    """Build a pattern for `attend`. Options are those of a study file."""
    return PATTERNS.choose_with(kind, options).build()
