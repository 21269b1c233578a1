"""The folder beside `out` in which an unfinished adaptation keeps its progress."""

import json
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from torch import Tensor

from lengthgen.adaptation.whitening import LayerMoments
from lengthgen.errors import InputError
from lengthgen.store.adaptation_records import AdaptationProgress
from lengthgen.store.locks import locked
from lengthgen.store.records import dump_record, load_record
from lengthgen.training.checkpoints import read_tensors, write_tensors

_STATE = "lengthgen-state.safetensors"
_MOMENTS = "lengthgen-moments.safetensors"
_LOCK = "lengthgen-adapt.lock"


def require_same(place: Path, stored: dict[str, Any], wanted: dict[str, Any]) -> None:
    """Refuse a folder that holds an adaptation with other settings."""
    for key, value in wanted.items():
        if stored.get(key) != value:
            is_digest = key in ("model", "text", "recipe")
            other = f"another {key}" if is_digest else f"--{key.replace('_', '-')} {stored.get(key)}"
            raise InputError(f"{place} holds an adaptation with {other}. Choose another --out, or delete that folder.")


class WorkFolder:
    """One file has the weights and the progress together, so a kill never leaves them out of step.

    Another has the moments that give the weights their coordinates. Another device would not find the same ones.
    """

    def __init__(self, out: Path, identity: dict[str, Any]) -> None:
        self.path = out.with_name(f"{out.name}.unfinished")
        self._file = self.path / _STATE
        self._moments_file = self.path / _MOMENTS
        self._identity = identity

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Keep other commands out. The folder goes afterwards if nothing is left in it."""
        self.path.mkdir(parents=True, exist_ok=True)
        with locked(self.path / _LOCK, 0):
            for partial in self.path.glob(".lengthgen-*.safetensors.*.partial"):
                partial.unlink()
            try:
                yield
            finally:
                with suppress(OSError):
                    if not self._file.exists():
                        self._moments_file.unlink(missing_ok=True)
                        (self.path / _LOCK).unlink(missing_ok=True)
                        self.path.rmdir()

    def progress(self) -> AdaptationProgress:
        if not self._file.exists():
            return AdaptationProgress()
        try:
            note = json.loads(read_tensors(self._file)[1] or "{}")
        except InputError as error:
            raise InputError(f"{error}. Delete it to start again.") from None
        require_same(self.path, note.get("identity", {}), self._identity)
        return load_record(AdaptationProgress, note["progress"], self._file)

    def weights(self) -> dict[str, Tensor]:
        return read_tensors(self._file)[0]

    def save(self, progress: AdaptationProgress, weights: dict[str, Tensor] | None = None) -> None:
        """Without `weights`, the stored ones stay."""
        note = json.dumps({"identity": self._identity, "progress": dump_record(progress)})
        write_tensors(self._file, self.weights() if weights is None else weights, note)

    def moments(self, layers: Iterable[str], device: str) -> dict[str, LayerMoments]:
        tensors = read_tensors(self._moments_file)[0]
        return {
            layer: LayerMoments(*(tensors[f"{layer}/{name}"].to(device) for name in LayerMoments._fields))
            for layer in layers
        }

    def save_moments(self, moments: dict[str, LayerMoments]) -> None:
        tensors: dict[str, Tensor] = {}
        for layer, found in moments.items():
            tensors |= {f"{layer}/{name}": value for name, value in found._asdict().items()}
        write_tensors(self._moments_file, tensors)

    def clear(self) -> None:
        self._file.unlink(missing_ok=True)
