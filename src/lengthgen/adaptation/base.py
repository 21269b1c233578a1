"""The one change to an adapted model's config: a larger base for its RoPE."""

import math
from typing import Any

from lengthgen.pretrained.methods import NtkExtension, YarnExtension
from lengthgen.pretrained.model_info import global_rope

_AMPLE_FACTOR = 4.0


class LargerBase(NtkExtension):
    """Raises `rope_theta`, which every engine reads alike, and takes out whatever follows the input's length."""

    def defaults(self) -> dict[str, Any]:
        """A small stretch is squared, since a model seldom recalls over all of its trained length."""
        stretch = super().defaults()["factor"]
        return {"factor": max(stretch, min(stretch**2, _AMPLE_FACTOR))}

    def rope_parameters(self, stock: dict[str, Any], channels: int) -> dict[str, Any] | None:
        if stock["rope_type"] == "yarn":  # vLLM takes the longest input from the factor
            yarn = YarnExtension(YarnExtension.Config(), self.trained, self.length)
            return yarn.rope_parameters(stock, channels)
        raised = super().rope_parameters(stock | {"rope_type": "default"}, channels)
        assert raised is not None
        if stock["rope_type"] == "dynamic":
            return {key: value for key, value in raised.items() if key not in ("factor", "type")}
        return stock | {"rope_theta": raised["rope_theta"]}


class OneTableBase(LargerBase):
    """Also gives LongRoPE its long table at every length, since engines choose between its two by different rules."""

    def leaves_alone(self, tokens: int) -> bool:
        return False

    def rope_parameters(self, stock: dict[str, Any], channels: int) -> dict[str, Any] | None:
        entry = super().rope_parameters(stock, channels)
        assert entry is not None
        original = stock["original_max_position_embeddings"]
        factor = max(self.length, self.trained, original) / original
        gain = math.sqrt(1 + math.log(factor) / math.log(original))  # which all engines derive
        return entry | {"short_factor": stock["long_factor"], "factor": factor, "attention_factor": gain}


def larger_base(text_config: Any, trained: int, length: int) -> LargerBase:
    kind = OneTableBase if global_rope(text_config).get("rope_type") == "longrope" else LargerBase
    return kind(kind.Config(), trained, length)
