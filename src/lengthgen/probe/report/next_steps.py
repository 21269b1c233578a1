"""What to do after a probe: whether a server can run the best method, and the lines to paste."""

from types import SimpleNamespace
from typing import Any

from lengthgen.pretrained.model_info import has_rope
from lengthgen.pretrained.snippets import SERVERS, adapt_command, export_command, generation_code
from lengthgen.probe.adaptable import length_refusal
from lengthgen.probe.report.results import ProbeResult


def serving(probe: ProbeResult, chosen: str) -> str:
    """Say which servers can run an extension."""
    method = probe.record.methods[chosen]
    if method.follows_length:
        return f"Neither vLLM nor llama.cpp runs {chosen} as it was measured, with each input's own length."
    if chosen == "truncate":
        return "Neither vLLM nor llama.cpp truncates in this way, but you can cut each prompt before you send it."
    if method.servers is None:
        return f"This folder does not record whether vLLM or llama.cpp can run {chosen}. `lengthgen export` says so."
    if not method.servers:
        return f"Neither vLLM nor llama.cpp can run {chosen} on this model. Only transformers can."
    text = f"A config holds {chosen}, so {' and '.join(method.servers)} can run it."
    return text + "".join(f" No settings are known for {name}." for name in SERVERS if name not in method.servers)


def python_code(probe: ProbeResult) -> str:
    """The Python that applies the chosen extension. It is empty if there is none."""
    if probe.chosen is None or probe.chosen == "stock":
        return ""
    method = probe.record.methods[probe.chosen]
    return generation_code(probe.chosen, _lengths(probe) | method.settings, follows_length=method.follows_length)


def commands(probe: ProbeResult) -> str:
    """The commands to run next, each under a comment. They are empty if nothing is to be done."""
    record = probe.record
    chosen = probe.chosen
    steps = []
    wants_training = probe.nothing_works or (chosen == "stock" and probe.falls_short(chosen))
    if chosen is not None and chosen != "stock":
        method = record.methods[chosen]
        wants_training = not method.servers or probe.falls_short(chosen)
        if not method.follows_length:
            comment = f"Save the model with {chosen}"
            if method.servers == []:
                comment += ", for transformers alone"
            steps.append(f"# {comment}:\n{export_command(record.model, chosen, _lengths(probe) | method.settings)}")
    if wants_training and _is_adaptable(probe):
        comment = f"Train a plain checkpoint for {probe.longest:,} tokens, which servers run"
        flags = [] if record.options["template"] else ["--no-template"]
        steps.append(f"# {comment}:\n{adapt_command(record.model, _lengths(probe), flags)}")
    return "\n".join(steps)


def _lengths(probe: ProbeResult) -> dict[str, Any]:
    if probe.trained == probe.record.claimed:
        return {"length": probe.longest}
    return {"length": probe.longest, "train_length": probe.trained}


def _is_adaptable(probe: ProbeResult) -> bool:
    """Old folders do not record the model's config, but only a model with RoPE takes an extension."""
    config = SimpleNamespace(**probe.record.identity.config)
    rotates = bool(probe.extensions) or has_rope(config)
    return rotates and not length_refusal(config, probe.trained, probe.longest)
