"""Writes the Python and the commands that a user can paste, to run an extension here or in another engine.

The engines' settings follow the source of vLLM 0.36 and of llama.cpp b9222.
"""

import copy
import json
import math
import shlex
from pathlib import Path
from typing import Any

from lengthgen.pretrained.model_info import GLOBAL, claimed_length, global_rope, has_local_rope

SERVERS = ("vLLM", "llama.cpp")
UNKNOWN_ARCHITECTURE = "ARCH"
_LENGTH_FLAGS = {"length": "--length", "train_length": "--train-length"}
# The `general.architecture` of a GGUF file, by the `model_type` of the text config.
_GGUF_ARCHITECTURES = {
    "cohere": "command-r",
    "gemma": "gemma",
    "gemma2": "gemma2",
    "gemma3_text": "gemma3",
    "gpt_neox": "gptneox",
    "gpt_oss": "gpt-oss",
    "lfm2": "lfm2",
    "llama": "llama",
    "llama4_text": "llama4",
    "mistral": "llama",
    "mixtral": "llama",
    "olmo3": "olmo2",
    "phi3": "phi3",
    "qwen2": "qwen2",
    "qwen3": "qwen3",
    "qwen3_moe": "qwen3moe",
    "qwen3_vl_text": "qwen3vl",
    "smollm3": "smollm3",
}
# vLLM's code for these families reads any RoPE settings as one of a few kinds.
_VLLM_ROPE_TYPES = {"gpt_oss": ("yarn",), "deepseek_v2": ("default", "yarn"), "deepseek_v3": ("default", "yarn")}


def call_text(method: str, options: dict[str, Any]) -> str:
    keywords = ", ".join(f"{key}={value!r}" for key, value in options.items())
    return f'lg.extend(model, "{method}", {keywords})'


def generation_code(method: str, options: dict[str, Any], *, follows_length: bool = False) -> str:
    """Write a call of `generate` under a method, which is set for each input's own length if it `follows_length`."""
    call = call_text(method, options)
    if follows_length:
        call = call.replace(f"length={options['length']}", 'length=inputs["input_ids"].shape[1] + 64', 1)
    # Without `max_new_tokens`, transformers refuses a prompt that is longer than the config's length.
    generate = "output = model.generate(**inputs, max_new_tokens=64)"
    return f"import lengthgen as lg\n\nwith {call}:\n    {generate}"


def loading_code(folder: str, auto_class: str, has_code: bool) -> str:
    arguments = json.dumps(folder, ensure_ascii=False)
    if has_code:
        arguments += ", trust_remote_code=True"
    return (
        f"from transformers import {auto_class}, AutoTokenizer\n\n"
        f"model = {auto_class}.from_pretrained({arguments})\n"
        f"tokenizer = AutoTokenizer.from_pretrained({arguments})"
    )


def export_command(model: str, method: str, options: dict[str, Any]) -> str:
    settings = [f"{key}={value}" for key, value in options.items() if key not in _LENGTH_FLAGS and value is not None]
    return shlex.join(["lengthgen", "export", model, method, *settings, *_length_flags(options), "--out", "extended"])


def adapt_command(model: str, options: dict[str, Any], flags: list[str]) -> str:
    """The command that trains a model for the length in the `options` of `extend`."""
    return shlex.join(["lengthgen", "adapt", model, *_length_flags(options), "--out", "adapted", *flags])


def _length_flags(options: dict[str, Any]) -> list[str]:
    return [word for key, flag in _LENGTH_FLAGS.items() if key in options for word in (flag, str(options[key]))]


def servers_for(config: Any, changes: dict[str, Any], length: int) -> list[str]:
    """The servers for which settings are known that make these changes to a model's config."""
    settings = vllm_command(Path(), config, changes, length), llama_cpp_flags(config, changes, length)
    return [name for name, found in zip(SERVERS, settings, strict=True) if found is not None]


def vllm_command(folder: Path, config: Any, changes: dict[str, Any], length: int) -> str | None:
    """The command that serves a model with these changes to its config, or None if vLLM cannot take them.

    vLLM's own "ntk" and "dynamic" have other formulas, so they are given as a larger base, as in the config.
    """
    changes = copy.deepcopy(changes)
    rope = _changed_rope(changes)
    text = config.get_text_config()
    known_types = _VLLM_ROPE_TYPES.get(text.model_type)
    if rope and known_types and rope["rope_type"] not in known_types:
        return None
    if not changes:  # vLLM refuses a length above the config's
        length = min(length, claimed_length(config) or length)
    if rope.get("rope_type") == "longrope":  # vLLM ignores attention_factor under LongRoPE
        rope["short_mscale"] = rope["long_mscale"] = rope["attention_factor"]
    words = ["vllm", "serve", str(folder), "--max-model-len", str(length)]
    if changes:
        overrides = changes if text is config else {"text_config": changes}
        words += ["--hf-overrides", json.dumps(overrides)]
    return shlex.join(words)


def llama_cpp_flags(config: Any, changes: dict[str, Any], length: int) -> str | None:
    """The flags that make these changes to a GGUF file of the model, or None if none are known to."""
    if "sliding_window" in changes:
        return None
    text = config.get_text_config()
    flags = f"--ctx-size {length}"
    if length > getattr(text, "max_position_embeddings", length):
        # llama-server cuts --ctx-size down to the length that the file claims.
        architecture = _GGUF_ARCHITECTURES.get(text.model_type, UNKNOWN_ARCHITECTURE)
        flags += f" --override-kv {architecture}.context_length=int:{length}"
    rope = _changed_rope(changes)
    if not rope:
        return flags
    kind = rope["rope_type"]
    factor = rope.get("factor", 1)
    usual_gain = 1 + 0.1 * math.log(factor)
    if kind not in ("default", "linear", "yarn") or rope.get("mscale_all_dim"):
        return None
    if not math.isclose(rope.get("attention_factor") or usual_gain, usual_gain, rel_tol=1e-3):
        return None
    if has_local_rope(text) and rope["rope_theta"] != global_rope(text)["rope_theta"]:
        return None  # in some families the flag reaches the local layers too
    if kind == "default":
        return f"{flags} --rope-scaling none --rope-freq-base {rope['rope_theta']:.9g}"
    flags += f" --rope-scaling {kind} --rope-freq-base {rope['rope_theta']:.9g} --rope-scale {factor:.9g}"
    if kind == "yarn":
        flags += f" --yarn-orig-ctx {rope['original_max_position_embeddings']:.9g}"
        flags += f" --yarn-beta-fast {rope.get('beta_fast') or 32:.9g}"
        flags += f" --yarn-beta-slow {rope.get('beta_slow') or 1:.9g}"
    return flags


def _changed_rope(changes: dict[str, Any]) -> dict[str, Any]:
    parameters = changes.get("rope_parameters", {})
    return parameters.get(GLOBAL, parameters)
