"""The command that saves a pretrained model with an extension."""

import json
from pathlib import Path
from typing import TYPE_CHECKING

from lengthgen.cli.flags import with_options
from lengthgen.errors import InputError, describe

if TYPE_CHECKING:
    from lengthgen.pretrained.export import Export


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
    """Write a folder that transformers loads with an extension in force, check its logits, and forecast its recall.

    Args:
        model: A name on the hub, or a folder.
        method: Any of `lengthgen list extensions`. One that no config can hold is written with its own code.
        options: OPTION=VALUE, such as factor=8.
        length: The most tokens expected, prompt and output together.
        out: A new folder.
        train_length: The length that the model was trained on. By default the length that its config claims.
        device: For the check and the forecast: auto, cpu, cuda, cuda:N or mps.
        trust_code: Run code that comes with the model.
    """
    from lengthgen.cli.terminal import say
    from lengthgen.devices import find_devices
    from lengthgen.pretrained.comparison import MismatchError
    from lengthgen.pretrained.export import export

    table = with_options(method, options) | {"kind": method}
    out = out.expanduser()
    device = find_devices(device)[0]
    try:
        done = export(model, table, length, train_length, out, device, trust_code)
    except MismatchError as error:
        say(f"Nothing was written: {error}.")
        return 1
    _show_check(done, out)
    if done.changes is None:
        _show_loading(done, out)
    else:
        _show_settings(done, out)
    print(flush=True)  # the forecast takes a while
    _show_forecast(model, done, device, trust_code)
    return 0


def _show_check(done: "Export", out: Path) -> None:
    scale = ""
    if done.checked is not done.method:
        scale = f", with {done.kind} scaled down to a trained length of {done.checked.trained:,}"
    print(
        f"Wrote {out}. Loaded again by transformers alone, its logits are within {done.difference:.1e} of those of "
        f"lg.extend, at positions up to {done.last_position:,}{scale}.\n"
    )


def _show_loading(done: "Export", out: Path) -> None:
    from lengthgen.pretrained.loading import auto_class
    from lengthgen.pretrained.snippets import loading_code

    print(f"No config can hold {done.kind} for this model, so the folder has code of its own.")
    print("vLLM and llama.cpp cannot run it. It needs only torch and transformers:\n")
    print(loading_code(str(out), auto_class(done.original).__name__, has_code=True))


def _show_settings(done: "Export", out: Path) -> None:
    from lengthgen.pretrained import snippets

    changes = done.changes or {}
    if changes:
        print("Its config differs in:")
        for key, value in changes.items():
            print(f"  {key}: {json.dumps(value)}")
    else:
        print(f"{done.kind} changes nothing at this length, so the config is the model's own.")
    serve = snippets.vllm_command(out, done.original, changes, done.method.length)
    if serve is None:
        print("\nvLLM cannot take these RoPE settings for this family.")
    else:
        print(f"\nvLLM, from its source (not run):\n  {serve}")
    flags = snippets.llama_cpp_flags(done.original, changes, done.method.length)
    if flags is None:
        print("\nNo flags of llama.cpp are known to do the same for this model.")
    elif snippets.UNKNOWN_ARCHITECTURE in flags:
        print(f"\nllama.cpp, on a GGUF file of these weights. For ARCH, put its general.architecture:\n  {flags}")
    else:
        print(f"\nllama.cpp, on a GGUF file of these weights:\n  {flags}")


def _show_forecast(model: str, done: "Export", device: str, trust_code: bool) -> None:
    from lengthgen.forecasts.exports import forecast_recall
    from lengthgen.pretrained.extension import call_options
    from lengthgen.pretrained.model_info import has_rope
    from lengthgen.pretrained.snippets import adapt_command
    from lengthgen.probe.adaptable import length_refusal

    method = done.method
    try:
        forecast = forecast_recall(model, done, device, trust_code)
    except (InputError, RuntimeError) as error:  # the folder is sound, even if a device has no room for a forecast
        print(f"No forecast of recall: {error.reason if isinstance(error, InputError) else describe(error)}")
        return
    recall = forecast.exported
    print(
        f"Forecast, from short inputs alone: it recalls {recall.value:.0%} ({recall.low:.0%} to {recall.high:.0%}) of "
        f"the codes in {method.length:,} tokens. The stock model's forecast is {forecast.stock:.0%} at "
        f"{method.trained:,}."
    )
    config = done.original.get_text_config()
    if forecast.is_poor and has_rope(config) and not length_refusal(config, method.trained, method.length):
        flags = ["--trust-code"] if trust_code else []
        command = adapt_command(model, call_options(method, done.original), flags)
        print(f"That is poor. To train a plain checkpoint to recall at this length, run instead:\n  {command}")
