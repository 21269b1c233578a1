"""Adds to a saved model what transformers 4 needs to load it, in forms that version 5 reads in the same way."""

from pathlib import Path
from typing import Any

from lengthgen.pretrained.model_info import global_rope, has_local_rope
from lengthgen.store.files import read_json, write_json


def add_rope_keys(config: Any) -> None:
    """Repeat a text config's `rope_parameters` under the keys of version 4, which would take its defaults instead."""
    scaling = global_rope(config)
    if "rope_theta" not in scaling:
        return
    if has_local_rope(config) and config.model_type not in ("gemma3_text", "gemma3n_text", "olmo3"):
        return  # version 4 has no such family, and version 5 would take the keys for those of every layer
    keys = {"rope_theta": scaling.pop("rope_theta")}
    if "partial_rotary_factor" in scaling:
        keys["partial_rotary_factor"] = scaling.pop("partial_rotary_factor")
    if config.model_type.startswith("gpt_neox"):
        keys["rotary_emb_base"] = keys["rope_theta"]
        keys["rotary_pct"] = keys.get("partial_rotary_factor", 1.0)
    if config.model_type.startswith("gemma3"):
        keys["rope_local_base_freq"] = config.rope_parameters["sliding_attention"]["rope_theta"]
    if "theta" in vars(config):  # LFM2
        keys["theta"] = keys["rope_theta"]
    if "type" in scaling:  # version 4 prefers this name of `rope_type`
        scaling["type"] = scaling["rope_type"]
    keys["rope_scaling"] = None if scaling == {"rope_type": "default"} else scaling
    vars(config).update(keys)  # setting `rope_scaling` as an attribute would replace `rope_parameters`


def can_hold(config: Any, entry: dict[str, Any]) -> bool:
    """Whether version 4 can give these `rope_parameters` to the global layers. Its OLMo 3 has one base for all."""
    return config.model_type != "olmo3" or entry["rope_theta"] == global_rope(config)["rope_theta"]


def adapt_tokenizer(folder: Path) -> None:
    """Give a saved tokenizer's settings the names that both versions know."""
    file = folder / "tokenizer_config.json"
    settings = read_json(file)
    if settings.get("tokenizer_class") == "TokenizersBackend":
        settings["tokenizer_class"] = "PreTrainedTokenizerFast"
    if isinstance(settings.get("extra_special_tokens"), list):
        settings["additional_special_tokens"] = settings.pop("extra_special_tokens")
    write_json(file, settings)
