"""What a model's config and modules say about its positions."""

from typing import Any

from torch import nn

from lengthgen.errors import InputError

_LENGTH_KEYS = ("max_position_embeddings", "max_seq_len", "seq_length", "max_sequence_length")


class UnsupportedError(InputError):
    """An error for a method that cannot be applied to this model."""


def claimed_length(config: Any) -> int | None:
    """The trained length that a config gives, under any of its usual keys."""
    config = config.get_text_config()
    found = (getattr(config, key, None) for key in _LENGTH_KEYS)
    return next((value for value in found if isinstance(value, int) and value > 1), None)


def table_rows(model: Any) -> int | None:
    """The longest input of a model with a learned table of positions. Some tables have two spare rows."""
    claimed, tokens = claimed_length(model.config), model.get_input_embeddings()
    tables = [part for part in model.modules() if isinstance(part, nn.Embedding) and part.weight is not tokens.weight]
    return claimed if claimed and any(0 <= table.num_embeddings - claimed <= 2 for table in tables) else None


def check_causal(model: Any) -> None:
    if not hasattr(model, "get_output_embeddings"):
        raise InputError(f"expected a model from transformers' AutoModelForCausalLM, not a {type(model).__name__}")
    if model.get_output_embeddings() is None or getattr(model.config, "is_encoder_decoder", False):
        raise UnsupportedError(f"{type(model).__name__} is not a causal language model with its output layer")


def own_window(config: Any) -> int | None:
    """The size of the model's sliding window, if every layer has one."""
    config = config.get_text_config()
    kinds = getattr(config, "layer_types", None) or ["sliding_attention"]
    return getattr(config, "sliding_window", None) if set(kinds) == {"sliding_attention"} else None
