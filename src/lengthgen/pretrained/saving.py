"""Writes a model's folder, which appears whole or not at all."""

import copy
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest.mock import patch

from lengthgen.errors import InputError
from lengthgen.pretrained import version_4
from lengthgen.pretrained.extension import changed_config
from lengthgen.pretrained.loading import processor_files
from lengthgen.store.locks import is_held, locked

_SCRATCH_PREFIX = ".lengthgen-export-"
_LOCK = "export.lock"
_STAGED = "model"


def require_new_folder(out: Path) -> None:
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise InputError(f"{out} already exists, and is not an empty folder. Choose another --out.")


@contextmanager
def staged(out: Path) -> Iterator[Path]:
    """Yield a hidden, empty folder beside `out`. It becomes `out` if the block ends without an error."""
    out = out.resolve()
    out.parent.mkdir(parents=True, exist_ok=True)
    _remove_abandoned(out.parent)
    scratch = tempfile.TemporaryDirectory(dir=out.parent, prefix=_SCRATCH_PREFIX)
    with scratch, locked(Path(scratch.name, _LOCK), 0):
        folder = Path(scratch.name, _STAGED)
        folder.mkdir()
        yield folder
        require_new_folder(out)  # something may have been put there meanwhile
        if out.exists():  # it may be the working folder, which must stay
            for path in folder.iterdir():
                shutil.move(path, out)
        else:
            folder.replace(out)


def _remove_abandoned(parent: Path) -> None:
    """Remove the hidden folders that killed commands have left."""
    for lock in parent.glob(f"{_SCRATCH_PREFIX}*/{_LOCK}"):
        # A command that has no folder yet may be about to take its lock.
        if lock.with_name(_STAGED).is_dir() and not is_held(lock):
            shutil.rmtree(lock.parent, ignore_errors=True)


def save_checkpoint(
    model: Any, tokenizer: Any, source_name: str, changes: dict[str, Any], length: int, folder: Path
) -> None:
    """Save a model with `changes` to its text config, and a tokenizer that takes `length` tokens. Neither is changed.

    The files that prepare a multimodal model's inputs are copied from `source_name`, a hub name or a folder.
    """
    generation = copy.copy(model.generation_config)
    if generation.max_length == getattr(model.config.get_text_config(), "max_position_embeddings", 0):
        generation.max_length = max(generation.max_length, length)
    with patch.multiple(model, config=changed_config(model.config, changes), generation_config=generation):
        model.save_pretrained(folder)
    tokenizer = copy.copy(tokenizer)
    tokenizer.model_max_length = max(tokenizer.model_max_length, length)
    tokenizer.save_pretrained(folder)
    version_4.adapt_tokenizer(folder)
    for file, path in processor_files(source_name, model.config).items():
        shutil.copyfile(path, folder / file)
