"""Attention under any encoding and pattern, in memory linear in length.

Shapes throughout: `batch`, `heads`, `queries` or `keys` tokens, `dim` channels per head, `levels` of IDs.
An axis written `b` is the batch, or 1 where all rows agree.
"""

from lengthgen.attention.api import attend_layer
from lengthgen.attention.cache import Cache
from lengthgen.attention.encoding import Encoding, EncodingChain, Shape, Weighting
from lengthgen.attention.hooks import Observer
from lengthgen.attention.layer import Call
from lengthgen.attention.pattern import Candidates, Pattern, Region
from lengthgen.attention.plan import AttentionPlan, plan_attention
from lengthgen.attention.tile import Tile, Tokens

__all__ = [
    "AttentionPlan",
    "Cache",
    "Call",
    "Candidates",
    "Encoding",
    "EncodingChain",
    "Observer",
    "Pattern",
    "Region",
    "Shape",
    "Tile",
    "Tokens",
    "Weighting",
    "attend_layer",
    "plan_attention",
]
