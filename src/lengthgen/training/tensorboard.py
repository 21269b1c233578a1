"""A run's log as TensorBoard events."""

import shutil
from pathlib import Path
from typing import Any


class TensorBoardLog:
    """It is written anew from the log at every start, so a resumed run shows no step twice."""

    def __init__(self, folder: Path, log: list[dict[str, Any]]) -> None:
        from torch.utils.tensorboard import SummaryWriter

        shutil.rmtree(folder, ignore_errors=True)
        self._writer = SummaryWriter(str(folder), flush_secs=10)
        for entry in log:
            self.add(entry)

    def add(self, entry: dict[str, Any]) -> None:
        values = {f"train/{name}": entry[name] for name in ("loss", "learning_rate")}
        values |= {f"length/{length}": score for length, score in entry.get("scores", {}).items()}
        for name, value in values.items():
            self._writer.add_scalar(name, value, entry["step"])

    def close(self) -> None:
        self._writer.close()
