"""A run's log as TensorBoard events."""

import shutil
from pathlib import Path

from lengthgen.store.run_records import LogEntry


class TensorBoardLog:
    """Writes a run's log as TensorBoard events.

    They are written anew from the log at every start, so a resumed run shows no step twice.
    """

    def __init__(self, folder: Path, log: list[LogEntry]) -> None:
        from torch.utils.tensorboard import SummaryWriter

        shutil.rmtree(folder, ignore_errors=True)
        self._writer = SummaryWriter(str(folder), flush_secs=10)
        for entry in log:
            self.add(entry)

    def add(self, entry: LogEntry) -> None:
        values = {"train/loss": entry.loss, "train/learning_rate": entry.learning_rate}
        values |= {f"length/{length}": score for length, score in entry.scores.items()}
        for name, value in values.items():
            self._writer.add_scalar(name, value, entry.step)

    def close(self) -> None:
        self._writer.close()
