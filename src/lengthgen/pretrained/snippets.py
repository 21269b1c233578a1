"""Writes the Python and the commands that a user can paste."""

import shlex
from typing import Any

_FLAGS = ("length", "train_length")


def call_text(method: str, options: dict[str, Any]) -> str:
    return f'lg.extend(model, "{method}", {", ".join(f"{key}={value!r}" for key, value in options.items())})'


def generation_code(method: str, options: dict[str, Any], *, follows_length: bool = False) -> str:
    """Write a call of `generate` under a method, which is set for each input's own length if it `follows_length`."""
    call = call_text(method, options)
    if follows_length:
        call = call.replace(f"length={options['length']}", 'length=inputs["input_ids"].shape[1] + 64', 1)
    # Without `max_new_tokens`, transformers refuses a prompt that is longer than the config's length.
    generate = "output = model.generate(**inputs, max_new_tokens=64)"
    return f"import lengthgen as lg\n\nwith {call}:\n    {generate}"


def export_command(model: str, method: str, options: dict[str, Any]) -> str:
    settings = [f"{key}={value}" for key, value in options.items() if key not in _FLAGS]
    flags = [word for key in _FLAGS if key in options for word in (f"--{key.replace('_', '-')}", str(options[key]))]
    return shlex.join(["lengthgen", "export", model, method, *settings, *flags, "--out", "extended"])
