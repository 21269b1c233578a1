"""Saves and loads weights and resume states, as safetensors with a checksum. Nothing is ever unpickled."""

import hashlib
import json
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from lengthgen.errors import DamagedError, InputError
from lengthgen.store.files import write_bytes
from lengthgen.store.records import dump_record, load_record
from lengthgen.store.run_folder import RunFolder
from lengthgen.store.run_records import LogEntry
from lengthgen.training.step import Trainer


@dataclass
class TrainingHistory:
    """What training has done so far."""

    step: int = 0
    seconds: float = 0.0
    log: list[LogEntry] = field(default_factory=list)
    recent: list[float] = field(default_factory=list)
    """The losses since the last entry of the log."""
    fingerprint: str = ""
    """The fingerprint in the run's config, which shows whose checkpoint this is."""


def _checksum(tensors: dict[str, Tensor], note: str) -> str:
    content = hashlib.sha256(note.encode())
    for name in sorted(tensors):
        content.update(name.encode())
        content.update(tensors[name].flatten().view(torch.uint8).numpy().data)
    return content.hexdigest()


def write_tensors(path: Path, tensors: dict[str, Tensor], note: str = "") -> None:
    write_bytes(path, serialize(tensors, note))


def serialize(tensors: dict[str, Tensor], note: str = "") -> bytes:
    tensors = {
        name: tensor.detach().cpu().clone(memory_format=torch.contiguous_format) for name, tensor in tensors.items()
    }
    # One key, since several would be written in no fixed order and the file's hash would vary.
    return save(tensors, {"lengthgen": f"{_checksum(tensors, note)} {note}"})


def read_tensors(path: Path) -> tuple[dict[str, Tensor], str]:
    try:
        with safe_open(path, "pt") as file:
            names = file.keys()
            tensors = {name: file.get_tensor(name).clone() for name in names}
            stamp = (file.metadata() or {}).get("lengthgen")
    except (SafetensorError, ValueError) as error:
        raise DamagedError(f"{path} is damaged: {error}") from None
    if stamp is None:  # saved by the user, with safetensors itself
        return tensors, ""
    checksum, _, note = stamp.partition(" ")
    if checksum != _checksum(tensors, note):
        raise DamagedError(f"{path} is damaged: its contents do not match their checksum")
    return tensors, note


def save_checkpoint(run: RunFolder, trainer: Trainer, history: TrainingHistory, best: dict[str, Tensor]) -> None:
    """Save the weights, the optimizer, the history and the `best` weights so far.

    The checkpoint before is kept, in case of later damage.
    """
    tensors = {f"model/{name}": value for name, value in trainer.decoder.state_dict().items()}
    tensors |= {f"best/{name}": value for name, value in best.items()}
    tensors |= {f"optimizer/{name}": value for name, value in trainer.optimizer.state().items()}
    write_tensors(run.checkpoint(history.step), tensors, json.dumps(dump_record(history)))
    earlier = [file for file in run.checkpoints() if file < run.checkpoint(history.step)]
    for file in earlier[1:]:
        file.unlink()


def restore_checkpoint(
    run: RunFolder, trainer: Trainer, fingerprint: str, notice: Callable[[str], None]
) -> tuple[TrainingHistory, dict[str, Tensor]]:
    """Load the newest sound checkpoint, if there is one, and return its history and its best weights.

    A checkpoint that another run has saved is refused.
    """
    for file in run.checkpoints():
        try:
            tensors, note = read_tensors(file)
            history = load_record(TrainingHistory, json.loads(note or "{}"), file)
            if not history.step:
                raise InputError(f"{file} is damaged: it has no step")
        except InputError as error:
            notice(f"{error}; going back to the state before it")
            continue
        if fingerprint and history.fingerprint != fingerprint:
            raise InputError(f"{file} was saved by another run. Move it out of this run's folder.")
        best = _load_state(trainer, tensors)
        notice(f"resuming from step {history.step}")
        return history, best
    return TrainingHistory(fingerprint=fingerprint), {}


def _load_state(trainer: Trainer, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Give a trainer the weights and the optimizer's state in a checkpoint, and return the best weights in it."""
    owned: dict[str, dict[str, Tensor]] = {"model": {}, "best": {}, "optimizer": {}}
    for key, value in tensors.items():
        owner, _, name = key.partition("/")
        owned[owner][name] = value
    trainer.decoder.load_state_dict(owned["model"])
    trainer.optimizer.restore(owned["optimizer"])
    return owned["best"]
