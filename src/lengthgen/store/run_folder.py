"""Where everything lies in a run's folder."""

import json
import shutil
from pathlib import Path
from typing import Any

from lengthgen.errors import InputError
from lengthgen.store import queue
from lengthgen.store.files import FORMAT, digest, locked, read_json, read_versioned, write_bytes, write_json
from lengthgen.store.records import dump_record, load_record
from lengthgen.store.run_records import LogEntry, RunScores, RunStatus, ScoresFile, SlurmTicket
from lengthgen.store.study_records import RunConfig


class RunFolder:
    """The folder of one run: its config, weights, log, checkpoints and scores."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.config_file = path / "config.json"
        self.weights = path / "weights.safetensors"
        self.code = path / "code"
        self.board = path / "tensorboard"
        self._lock = path / "run.lock"
        self._status_file = path / "status.json"
        self._ticket = path / "slurm.json"

    @classmethod
    def open(cls, path: str | Path) -> "RunFolder":
        run = cls(Path(path).expanduser())
        if run.config_file.is_file():
            return run
        if inside := sorted(file.parent for file in run.path.glob("runs/*/config.json")):
            raise InputError(f"{path} is a study. Name one of its runs, such as {inside[0]}")
        raise InputError(
            f"{path} is not a run: " + ("it has no config.json" if run.path.exists() else "no such folder")
        )

    def locked(self) -> Any:
        return locked(self._lock, wait=15)

    def config(self) -> RunConfig:
        return load_record(RunConfig, read_versioned(self.config_file), self.config_file)

    def write_config(self, config: RunConfig) -> None:
        write_json(self.config_file, {"format": FORMAT, **dump_record(config)})

    def checkpoints(self) -> list[Path]:
        """The checkpoint files, the newest first."""
        return sorted(self.path.glob("checkpoint-*.safetensors"), reverse=True)

    def checkpoint(self, step: int) -> Path:
        return self.path / f"checkpoint-{step:010}.safetensors"

    def holds_results(self) -> bool:
        """Whether there is anything here that training again would destroy."""
        return self.weights.exists() or bool(self.checkpoints())

    def clear_leftovers(self) -> None:
        """Delete the halves of files that a kill left, and whatever was measured on earlier weights."""
        shutil.rmtree(self.path / "scores", ignore_errors=True)
        for file in [*self.path.glob(".*.safetensors.*.partial"), *self.path.glob("certificate*.json")]:
            file.unlink(missing_ok=True)

    def stored_status(self) -> RunStatus:
        try:
            return load_record(RunStatus, read_json(self._status_file), self._status_file)
        except (FileNotFoundError, InputError):  # it is rewritten too often to be synced, so a crash can empty it
            return RunStatus("stopped" if self.holds_results() else "waiting")

    def status(self) -> RunStatus:
        """The run's status as stored, unless the lock or Slurm's queue shows otherwise."""
        status = self.stored_status()
        if status.ended:
            return status
        job, state = self._slurm_job()
        active = status.state in ("training", "evaluating")
        if state is not None and not (active and state == "RUNNING"):
            status.state, status.detail = "queued", f"Slurm job {job}"
        elif job is not None and state is None and queue.live_jobs() is not None:
            status.state, status.detail = "stopped", f"Slurm job {job} has ended; its log is in the study's slurm/"
        elif active and not self.in_use():
            status.state = "stopped"
        return status

    def write_ticket(self, job: str, name: str) -> None:
        write_json(self._ticket, dump_record(SlurmTicket(job, name, str(self.path.resolve()))))

    def drop_ticket(self) -> None:
        self._ticket.unlink(missing_ok=True)

    def _slurm_job(self) -> tuple[str | None, str | None]:
        """The job that this run was given to, and its state if it is alive. A copy of the folder has none."""
        ticket = load_record(SlurmTicket, read_json(self._ticket), self._ticket) if self._ticket.exists() else None
        if ticket is None or ticket.path != str(self.path.resolve()):
            return None, None
        return ticket.job, (queue.live_jobs() or {}).get(f"{ticket.job} {ticket.name}")

    def in_queue(self) -> bool:
        return self._slurm_job()[1] is not None

    def write_status(self, status: RunStatus) -> None:
        write_json(self._status_file, dump_record(status), durable=status.state in ("diverged", "failed"))

    def in_use(self) -> bool:
        if self.in_queue():
            return True
        try:
            with locked(self._lock, wait=0):
                return False
        except InputError:
            return True
        except OSError:  # a read-only copy
            return False

    def log(self) -> list[LogEntry]:
        file = self.path / "log.jsonl"
        lines = file.read_bytes().splitlines() if file.exists() else []
        return load_record(list[LogEntry], [json.loads(line) for line in lines], file)

    def write_log(self, entries: list[LogEntry]) -> None:
        write_bytes(
            self.path / "log.jsonl", "".join(json.dumps(entry) + "\n" for entry in dump_record(entries)).encode()
        )

    def scores(self, settings: dict[str, Any]) -> RunScores:
        file = self.scores_file(settings)
        try:
            stored = load_record(ScoresFile, read_json(file), file)
        except (FileNotFoundError, InputError):  # damaged scores are measured again
            return RunScores(settings)
        cells = {(cell.length, cell.second_length): cell for cell in stored.cells}
        return RunScores(stored.settings, cells, stored.certificate)

    def write_scores(self, scores: RunScores) -> None:
        cells = sorted(scores.cells.values(), key=lambda cell: (cell.second_length or 0, cell.length))
        stored = ScoresFile(scores.settings, cells, scores.certificate)
        write_json(self.scores_file(scores.settings), dump_record(stored))

    def scores_file(self, settings: dict[str, Any]) -> Path:
        return self.path / "scores" / f"{digest(settings)}.json"
