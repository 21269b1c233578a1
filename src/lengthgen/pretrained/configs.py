"""Writes an extension method as changes to a model's config, where a config can hold it."""

import copy
from contextlib import suppress
from typing import Any

from lengthgen.config.spec import MAX_LENGTH
from lengthgen.pretrained.methods import ExtensionMethod, WindowExtension
from lengthgen.pretrained.model_info import UnsupportedError, global_rope
from lengthgen.pretrained.rotary import RotaryModule, rope_changes
from lengthgen.pretrained.self_check import SelfCheck

# The families whose code is known to give every layer the config's `sliding_window`.
_ALWAYS_SLIDING = ("mistral", "mixtral", "phi3")
_SLIDING_IF_ASKED = ("qwen2", "qwen3")


def require_config_form(method: ExtensionMethod) -> None:
    """Refuse a method that no model's config can hold."""
    if method.scaling() is None and type(method) not in (ExtensionMethod, WindowExtension):
        raise UnsupportedError("transformers has no setting for it")


def config_changes(method: ExtensionMethod, check: SelfCheck) -> dict[str, Any]:
    """The keys of the text config with which transformers gives the logits of `extend`. There may be none."""
    require_config_form(method)
    if type(method) is ExtensionMethod:
        return {}
    config = check.model.config.get_text_config()
    rotary = check.rotary
    method = method.static_form()
    if method.scaling() is None:
        if rotary.parameters["rope_type"] == "dynamic" or rotary.stage(method.trained) != rotary.stage(MAX_LENGTH):
            raise UnsupportedError("this model's RoPE would go on changing with the length, which a window must stop")
        changes = _window(method.config.size, config)
    else:
        changes = {} if method.leaves_alone(method.length) else _rope(method, rotary, config)
    # These two scalings take their strength from the length, which must then stay.
    may_grow = "rope_parameters" in changes or rotary.parameters["rope_type"] not in ("dynamic", "longrope")
    if may_grow and method.length > config.max_position_embeddings:
        changes["max_position_embeddings"] = method.length
    return changes


def changed_config(config: Any, changes: dict[str, Any]) -> Any:
    """Copy a whole model's config, and apply the changes to its text config."""
    config = copy.deepcopy(config)
    config.get_text_config().update(copy.deepcopy(changes))
    return config


def _rope(method: ExtensionMethod, rotary: RotaryModule, config: Any) -> dict[str, Any]:
    if rotary.parameters.get("mscale_all_dim"):
        raise UnsupportedError("this model's attention takes its scale from the RoPE settings too")
    for entry in filter(None, [rotary.entry(method), rotary.longrope_entry(method)]):
        changes = rope_changes(config, entry)
        # A config class may refuse or rename a scaling as it is loaded. Phi-3 knows only LongRoPE.
        with suppress(Exception):
            reloaded = type(config).from_dict(changed_config(config, changes).to_dict())
            if global_rope(reloaded)["rope_type"] == entry["rope_type"]:
                return changes
    raise UnsupportedError(f"{type(config).__name__} takes no such RoPE settings")


def _window(size: int, config: Any) -> dict[str, Any]:
    own = getattr(config, "sliding_window", None) or size
    if config.model_type in _ALWAYS_SLIDING:
        return {"sliding_window": min(own, size)}
    if config.model_type in _SLIDING_IF_ASKED and own >= size:
        layers = ["sliding_attention"] * config.num_hidden_layers
        return {"use_sliding_window": True, "sliding_window": size, "max_window_layers": 0, "layer_types": layers}
    raise UnsupportedError(f"{type(config).__name__} cannot give every layer that window")
