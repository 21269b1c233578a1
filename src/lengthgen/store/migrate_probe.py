"""Reads a probe of format 1 as one of format 2.

A measurement of format 1 is named by a digest of settings that its file does not hold. So it can be found, and renamed,
only when a probe asks for the same settings again.
"""

from pathlib import Path
from typing import Any

from lengthgen.errors import DamagedError
from lengthgen.store.files import digest, read_json

_METHOD_NAMES = {
    "stock": "Method",
    "truncate": "Truncate",
    "linear": "Linear",
    "ntk": "Ntk",
    "dynamic": "Dynamic",
    "yarn": "Yarn",
    "window": "Window",
    "blockwise": "Blockwise",
    "sinks": "Sinks",
    "lm-infinite": "LmInfinite",
    "self-extend": "SelfExtend",
    "rerope": "ReRope",
    "dual-chunk": "DualChunk",
}
"""Each extension's name in the digests of format 1."""
_QUICK_METHODS = ["yarn", "sinks", "self-extend"]
_UNRECORDED_OPTIONS = {
    "field": "text",
    "measure": ["loss", "retrieval", "diagnostics"],
    "documents": 6,
    "trials": 1,
    "template": True,
}
"""The defaults of the flags that format 1 did not record. A command that set one of these flags sets it again."""
_SCORING_RULE = 2
"""The version of the rule for scoring a user's questions that format 2 has too."""


def upgrade_probe_manifest(manifest: dict[str, Any], file: Path) -> dict[str, Any]:
    """Fill in what a probe.json of format 1 leaves out."""
    if manifest["format"] > 1:
        return manifest
    manifest = {"short": None, "chat": False, "judge": None} | manifest
    try:
        manifest["identity"] = {"config": {}} | manifest["identity"]
        manifest["options"] = _options(manifest)
        for result in manifest.get("results") or []:
            result["device"] = result.get("device") or manifest["device"]
            if "loss" in result:
                result.setdefault("targets", [])
    except (AttributeError, LookupError, TypeError) as error:
        raise DamagedError(f"{file} is damaged: a key is missing or has the wrong type ({error})") from None
    return manifest


def _options(manifest: dict[str, Any]) -> dict[str, Any]:
    # --quick was not recorded, but shows in its four default lengths and its three methods.
    lengths = manifest["lengths"]
    has_quick_methods = set(manifest["methods"]) <= {"stock", "truncate", *_QUICK_METHODS}
    quick = has_quick_methods and lengths == [lengths[-1] >> step for step in (3, 2, 1, 0)]
    return _UNRECORDED_OPTIONS | {
        "text": manifest["text"],
        "lengths": lengths,
        "targets": manifest["targets"],
        "train_length": manifest["trained"],
        "dtype": manifest["identity"]["dtype"],
        "quick": quick,
        "candidates": _QUICK_METHODS if quick else list(_METHOD_NAMES),
    }


def old_measurement_file(folder: Path, settings: dict[str, Any]) -> Path:
    """The file in which format 1 kept the measurement with these settings."""
    return folder / "measurements" / f"{digest(_old_settings(settings))}.json"


def _old_settings(settings: dict[str, Any]) -> list[Any]:
    def pick(*keys: str) -> list[Any]:
        return [settings[key] for key in keys]

    measure = settings["measure"]
    if measure == "key_tokens":
        return [measure, *pick("judge", "judge_trained", "short", "passage", "targets")]
    method = [_METHOD_NAMES.get(settings["method"]), *pick("options", "scaling", "trained")]
    if measure == "loss":
        return [measure, *method, *pick("length", "passage", "targets", "by_position")]
    if measure == "diagnosis":
        return [measure, *method, *pick("length", "passages")]
    if measure == "pass_key":
        head, tail = pick("head", "tail")
        chat_frame = [head, tail] if tail else []
        return ["retrieval", *method, *pick("length", "passage"), pick("hidden", "asked"), *chat_frame]
    questions = settings["questions"]
    wording = [[each["ending"], each["budget"], each["label"], each["references"]] for each in questions]
    scoring = [_SCORING_RULE] if questions[0]["task"] == "questions" else []
    return [measure, *method, settings["context"], wording, *scoring]


def read_old_measurement(file: Path) -> dict[str, Any]:
    """Read a measurement of format 1. A loss without its `targets` then fails to load, and so is measured again."""
    table = read_json(file)
    if isinstance(table, dict) and not table.get("device"):
        table["device"] = read_json(file.parents[1] / "probe.json")["device"]
    return table
