"""What a model's config and modules say about its positions.

Torch is imported only where it is used, since a probe's report needs this module and must start fast.
"""

from collections.abc import Iterable
from typing import Any

from lengthgen.errors import InputError

GLOBAL = "full_attention"
"""transformers' name for the kind of layer that sees the whole input."""
CACHE_KEYS = ("cache", "past_key_values")
"""The names that the cache has in one release of transformers or another."""
_LENGTH_KEYS = ("max_position_embeddings", "max_seq_len", "seq_length", "max_sequence_length")


class UnsupportedError(InputError):
    """An error for a method that cannot be applied to this model."""


def claimed_length(config: Any) -> int | None:
    """The trained length that a config gives, under any of its usual keys, or the length that its own YaRN covers."""
    config = config.get_text_config()
    found = (getattr(config, key, None) for key in _LENGTH_KEYS)
    claimed = next((value for value in found if isinstance(value, int) and value > 1), None)
    rope = global_rope(config)
    if claimed and rope.get("rope_type") == "yarn" and rope.get("factor"):
        return max(claimed, int(rope["factor"] * rope["original_max_position_embeddings"]))
    return claimed


def has_local_rope(config: Any) -> bool:
    """Whether each kind of layer has a RoPE of its own, as in Gemma 3."""
    return GLOBAL in (getattr(config, "rope_parameters", None) or {})


def global_rope(config: Any) -> dict[str, Any]:
    """The `rope_parameters` of the layers that see the whole input."""
    parameters = getattr(config, "rope_parameters", None) or {}
    return dict(parameters.get(GLOBAL, parameters) or {})


def has_rope(text_config: Any) -> bool:
    return "rope_theta" in global_rope(text_config)


def transformers_models(model: Any) -> list[Any]:
    """The transformers models among a module and its parts, the outermost first."""
    from transformers import PreTrainedModel

    return [part for part in model.modules() if isinstance(part, PreTrainedModel)]


def text_decoder(model: Any) -> Any:
    """The innermost model that holds the token embeddings, which leaves out any vision or audio tower."""
    table = model.get_input_embeddings()
    return [part for part in transformers_models(model) if table in part.modules()][-1]


def table_rows(model: Any) -> int | None:
    """The longest input of a model with a learned table of positions. Some tables have two spare rows."""
    from torch import nn

    claimed = claimed_length(model.config)
    tokens = model.get_input_embeddings()
    parts = text_decoder(model).modules()
    tables = [part for part in parts if isinstance(part, nn.Embedding) and part.weight is not tokens.weight]
    return claimed if claimed and any(0 <= table.num_embeddings - claimed <= 2 for table in tables) else None


def causal_model(model: Any) -> Any:
    """The causal language model itself, without a wrapper such as that of `torch.compile` or of peft."""
    from torch import nn

    found = transformers_models(model) if isinstance(model, nn.Module) else []
    if not found:
        raise InputError(f"expected a model from transformers' AutoModelForCausalLM, not a {type(model).__name__}")
    if found[0].get_output_embeddings() is None or getattr(found[0].config, "is_encoder_decoder", False):
        raise UnsupportedError(f"{type(found[0]).__name__} is not a causal language model with its output layer")
    return found[0]


def cache_among(values: Iterable[Any]) -> Any:
    """The cache among the arguments or the outputs of a pass, or None."""
    from transformers import Cache

    return next((value for value in values if isinstance(value, Cache)), None)


def own_window(text_config: Any) -> int | None:
    """The size of the model's sliding window, if every layer has one."""
    kinds = getattr(text_config, "layer_types", None) or ["sliding_attention"]
    return getattr(text_config, "sliding_window", None) if set(kinds) == {"sliding_attention"} else None


def attention_layers(config: Any) -> int | None:
    """How many layers have attention. A hybrid model has others too, such as convolutions."""
    config = config.get_text_config()
    kinds = getattr(config, "layer_types", None)
    if kinds:
        return sum(("attention" in kind and "linear" not in kind) or "hybrid" in kind for kind in kinds)
    return getattr(config, "num_hidden_layers", None)


class FlopCount:
    """Roughly counts the operations of a model's pass."""

    def __init__(self, model: Any) -> None:
        self._config = model.config.get_text_config()
        tables = {model.get_input_embeddings().weight, model.get_output_embeddings().weight}
        self._weights = sum(weight.numel() for weight in set(model.parameters()) - tables)

    def __call__(self, tokens: int, pairs: float, scored: int) -> float:
        """`pairs` counts each query's keys, and `scored` the tokens that get logits."""
        config = self._config
        attention = 4 * getattr(config, "num_hidden_layers", 1) * config.hidden_size * pairs
        return 2 * self._weights * tokens + attention + 2 * config.vocab_size * config.hidden_size * scored
