"""The one change to an adapted model's config: a larger base for its RoPE."""

import math
from typing import Any

from lengthgen.pretrained.methods import NtkExtension, YarnExtension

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
        entry = stock | {"rope_theta": raised["rope_theta"]}
        if stock["rope_type"] == "longrope":
            entry |= self._one_table(stock)
        return entry

    def _one_table(self, stock: dict[str, Any]) -> dict[str, Any]:
        """Engines choose between LongRoPE's two tables by different rules. They all derive this gain."""
        original = stock["original_max_position_embeddings"]
        factor = self.length / original
        gain = math.sqrt(1 + math.log(factor) / math.log(original))
        return {"short_factor": stock["long_factor"], "factor": factor, "attention_factor": gain}
