"""Loads a model and its tokenizer by hub name or from a folder, and explains what went wrong."""

import re
from pathlib import Path
from typing import Any

import torch

from lengthgen.errors import InputError, describe

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def load_pretrained(name: str, device: str, dtype: str, trust_code: bool) -> tuple[Any, Any]:
    from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer
    from transformers.utils import logging

    folder = Path(name).expanduser()
    if folder.exists():
        if not (folder / "config.json").is_file():
            raise InputError(f"{name} is not a model's folder: it holds no config.json")
        name = str(folder)
    elif not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name):
        raise InputError(f"{name} is neither a folder nor a model's name, such as EleutherAI/pythia-70m")
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        config = AutoConfig.from_pretrained(name, trust_remote_code=trust_code)
        tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=trust_code)
        model, report = AutoModelForCausalLM.from_pretrained(
            name, config=config, dtype=DTYPES[dtype], trust_remote_code=trust_code, output_loading_info=True
        )
    except Exception as error:
        raise InputError(f'cannot load "{name}": {_cause(error, folder.exists())}') from error
    if missing := sorted(report["missing_keys"]):
        raise InputError(f'"{name}" is not a whole causal language model: it has no weights for {missing[0]}')
    if len(tokenizer.encode("A short sentence.", add_special_tokens=False)) < 2:
        raise InputError(f'"{name}" has no usable tokenizer. Save one beside the model with save_pretrained.')
    return model.to(device).eval().requires_grad_(False), tokenizer


def _cause(error: BaseException, local: bool) -> str:
    """Say why a model did not load. A refused download arrives wrapped in other errors, with its status last."""
    chain = [error]
    while (below := chain[-1].__cause__ or chain[-1].__context__) is not None and below not in chain:
        chain.append(below)
    if "trust_remote_code" in str(error):
        return "it brings code of its own, and loading it runs that code. If you trust it, pass --trust-code."
    if "Unrecognized configuration class" in str(error):
        return "it is not a causal language model"
    statuses = [status for link in chain if (status := getattr(getattr(link, "response", None), "status_code", None))]
    if statuses and not local:
        return (
            f"there is no such folder, and the hub answered {statuses[-1]}. Check the name; "
            "a private or gated model needs `hf auth login`."
        )
    names = " ".join(type(link).__name__ for link in chain)
    if not local and re.search("Offline|Connect|Timeout|LocalEntryNotFound", names):
        return "it is not in the local cache, and the hub cannot be reached. Connect, or name a folder that holds it."
    return describe(error)[:400]
