"""The command that saves a model with an extension in its config."""

import json
from functools import reduce
from pathlib import Path


def export(
    model: str,
    method: str,
    /,
    *options: str,
    length: str,
    out: Path,
    train_length: str | None = None,
    device: str = "auto",
    trust_code: bool = False,
) -> int:
    """Write a folder that plain transformers loads with an extension in force, and check its logits.

    Args:
        model: A name on the hub, or a folder.
        method: linear, ntk, dynamic or yarn. Some families can hold window too.
        options: OPTION=VALUE, such as factor=8.
        length: The most tokens expected, prompt and output together.
        out: A new folder.
        train_length: The length that the model was trained on. By default the length that its config claims.
        device: For the check: auto, cpu, cuda, cuda:N or mps.
        trust_code: Run code that comes with the model.
    """
    from lengthgen.cli.terminal import say
    from lengthgen.config.options import merge, read_override
    from lengthgen.devices import find_devices
    from lengthgen.pretrained import snippets
    from lengthgen.pretrained.export import MismatchError, export

    table = reduce(merge, map(read_override, options), dict[str, object]()) | {"kind": method}
    out = out.expanduser()
    try:
        done = export(model, table, length, train_length, out, find_devices(device)[0], trust_code)
    except MismatchError as error:
        say(f"Nothing was written: {error}.")
        return 1
    print(
        f"Wrote {out}. Loaded again by transformers alone, its logits are within {done.difference:.1e} of those of "
        f"lg.extend, at positions up to {done.last_position:,}.\n"
        "Load it with transformers 5 or newer. Version 4 ignores its RoPE settings, and does not say so.\n"
    )
    if done.changes:
        print("Its config differs in:")
        for key, value in done.changes.items():
            print(f"  {key}: {json.dumps(value)}")
    else:
        print(f"{method} changes nothing at this length, so the config is the model's own.")
    print("\nvLLM, from its source (not run). The original model can stand in for the folder:")
    print(f"  {snippets.vllm_command(out, done.original, done.changes, done.method.length)}")
    flags = snippets.llama_cpp_flags(done.original, done.changes, done.method.length)
    if flags is None:
        print("\nllama.cpp has no flags that do the same for this model.")
    else:
        print(f"\nllama.cpp, on a GGUF file of the original model:\n  {flags}")
    return 0
