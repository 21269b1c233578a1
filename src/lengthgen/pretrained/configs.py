"""Writes an extension method as changes to a model's config, where a config can hold it."""

import copy
import warnings
from contextlib import ExitStack
from typing import Any

from lengthgen.config.spec import MAX_LENGTH
from lengthgen.pretrained.methods import ExtensionMethod, WindowExtension
from lengthgen.pretrained.model_info import UnsupportedError, global_rope
from lengthgen.pretrained.patching import shadow
from lengthgen.pretrained.rotary import RotaryModule, rope_changes
from lengthgen.pretrained.self_check import SelfCheck

_ALWAYS_SLIDING, _MAYBE_SLIDING = ("mistral", "mixtral", "phi3"), ("qwen2", "qwen3")
"""The families whose code is known to give every layer the config's `sliding_window`, the latter if asked to."""


def require_config_form(method: ExtensionMethod) -> None:
    """Refuse a method that no model's config can hold."""
    if method.scaling() is None and type(method) not in (ExtensionMethod, WindowExtension):
        raise UnsupportedError("transformers has no setting for it")


def config_changes(method: ExtensionMethod, check: SelfCheck) -> dict[str, Any]:
    """The keys of the text config with which transformers gives the logits of `extend`. There may be none."""
    require_config_form(method)
    if type(method) is ExtensionMethod:
        return {}
    config, method, rotary = check.model.config.get_text_config(), method.held(), check.rotary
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


def changed(config: Any, changes: dict[str, Any]) -> Any:
    """A copy of a whole model's config, with changes to that of its text."""
    config = copy.deepcopy(config)
    config.get_text_config().update(copy.deepcopy(changes))
    return config


def _rope(method: ExtensionMethod, rotary: RotaryModule, config: Any) -> dict[str, Any]:
    if rotary.parameters.get("mscale_all_dim"):
        raise UnsupportedError("this model's attention takes its scale from the RoPE settings too")
    for entry in filter(None, [rotary.entry(method), rotary.listed_entry(method)]):
        changes = rope_changes(config, entry)
        try:  # Phi-3, for one, knows no scaling but LongRoPE
            if (
                global_rope(type(config).from_dict(changed(config, changes).to_dict()))["rope_type"]
                == entry["rope_type"]
            ):
                return changes
        except Exception:
            continue
    raise UnsupportedError(f"{type(config).__name__} takes no such RoPE settings")


def _window(size: int, config: Any) -> dict[str, Any]:
    own = getattr(config, "sliding_window", None) or size
    if config.model_type in _ALWAYS_SLIDING:
        return {"sliding_window": min(own, size)}
    if config.model_type in _MAYBE_SLIDING and own >= size:
        layers = ["sliding_attention"] * config.num_hidden_layers
        return {"use_sliding_window": True, "sliding_window": size, "max_window_layers": 0, "layer_types": layers}
    raise UnsupportedError(f"{type(config).__name__} cannot give every layer that window")


def save_extended(model: Any, save: Any, changes: dict[str, Any], *arguments: Any, **options: Any) -> Any:
    """Call a model's `save_pretrained` with those changes in its config."""
    with ExitStack() as undo:
        shadow(model, "config", changed(model.config, changes), undo)
        return save(*arguments, **options)


def save_with_warning(save: Any, warning: str, *arguments: Any, **options: Any) -> Any:
    warnings.warn(warning, stacklevel=2)
    return save(*arguments, **options)
