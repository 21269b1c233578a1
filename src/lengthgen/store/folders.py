"""Where everything lies in a study folder and in a run folder."""

import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from lengthgen.errors import InputError
from lengthgen.store import queue
from lengthgen.store.files import FORMAT, digest, read_json, read_versioned, write_bytes, write_json
from lengthgen.store.records import RunScores, RunStatus


@contextmanager
def _locked(path: Path, wait: float) -> Iterator[None]:
    lock = FileLock(path)
    try:
        lock.acquire(timeout=wait)
    except Timeout:
        raise InputError(f"another lengthgen command is working in {path.parent}. Let it finish first.") from None
    try:
        yield
    finally:
        lock.release()


class RunFolder:
    """One training: its config, weights, log, resume state and scores."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.config_file = path / "config.json"
        self.weights = path / "weights.safetensors"
        self.code = path / "code"
        self.board = path / "tensorboard"
        self._lock = path / "run.lock"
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
        return _locked(self._lock, wait=15)

    def config(self) -> dict[str, Any]:
        return read_versioned(self.config_file)

    def write_config(self, config: dict[str, Any]) -> None:
        write_json(self.config_file, {"format": FORMAT, **config})

    def checkpoints(self) -> list[Path]:
        """Newest first."""
        return sorted(self.path.glob("checkpoint-*.safetensors"), reverse=True)

    def checkpoint(self, step: int) -> Path:
        return self.path / f"checkpoint-{step:010}.safetensors"

    def holds_results(self) -> bool:
        """Whether there is anything here that training again would destroy."""
        return self.weights.exists() or bool(self.checkpoints())

    def clear_leftovers(self) -> None:
        """Before training: the halves of files that a kill left, and whatever was measured on earlier weights."""
        shutil.rmtree(self.path / "scores", ignore_errors=True)
        for file in [*self.path.glob(".*.safetensors.*.partial"), *self.path.glob("certificate*.json")]:
            file.unlink(missing_ok=True)

    def stored_status(self) -> RunStatus:
        try:
            return RunStatus(**read_json(self.path / "status.json"))
        except (FileNotFoundError, InputError):  # it is rewritten too often to be synced, so a crash can empty it
            return RunStatus("stopped" if self.holds_results() else "waiting")

    def status(self) -> RunStatus:
        """As stored, unless the lock or Slurm's queue shows otherwise."""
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
        write_json(self._ticket, {"job": job, "name": name, "path": str(self.path.resolve())})

    def drop_ticket(self) -> None:
        self._ticket.unlink(missing_ok=True)

    def _slurm_job(self) -> tuple[str | None, str | None]:
        """The job that this run was given to, and its state if it is alive. A copy of the folder has none."""
        if not self._ticket.exists() or (ticket := read_json(self._ticket))["path"] != str(self.path.resolve()):
            return None, None
        return ticket["job"], (queue.live_jobs() or {}).get(f"{ticket['job']} {ticket['name']}")

    def in_queue(self) -> bool:
        return self._slurm_job()[1] is not None

    def write_status(self, status: RunStatus) -> None:
        write_json(self.path / "status.json", asdict(status), durable=status.state in ("diverged", "failed"))

    def in_use(self) -> bool:
        if self.in_queue():
            return True
        try:
            with _locked(self._lock, wait=0):
                return False
        except InputError:
            return True
        except OSError:  # a read-only copy
            return False

    def log(self) -> list[dict[str, Any]]:
        file = self.path / "log.jsonl"
        return [json.loads(line) for line in file.read_bytes().splitlines()] if file.exists() else []

    def write_log(self, entries: list[dict[str, Any]]) -> None:
        write_bytes(self.path / "log.jsonl", "".join(json.dumps(entry) + "\n" for entry in entries).encode())

    def scores(self, settings: dict[str, Any]) -> RunScores:
        file = self._scores_file(settings)
        try:
            return RunScores.read(read_json(file))
        except (FileNotFoundError, InputError):  # damaged scores are measured again
            return RunScores(settings)

    def write_scores(self, scores: RunScores) -> None:
        write_json(self._scores_file(scores.settings), scores.dump())

    def _scores_file(self, settings: dict[str, Any]) -> Path:
        return self.path / "scores" / f"{digest(settings)}.json"


class ResultFolder:
    """What a study and a probe have in common."""

    manifest_name: str

    def __init__(self, path: Path) -> None:
        self.path = path
        self.manifest_file = path / self.manifest_name
        self.results = path / "results.csv"
        self.report = path / "report.html"
        self.figures = path / "figures"
        self.corpora = path / "corpus"
        self.lock_file = path / "study.lock"

    def locked(self) -> Any:
        return _locked(self.lock_file, wait=0.5)

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Create the folder and hold its lock. If the input is refused, leave the folder as it was found."""
        if self.path.exists() and not self.path.is_dir():
            raise InputError(f"{self.path} is a file. Name a folder for --out.")
        new = [path for path in (self.path, self.lock_file, self.corpora) if not path.exists()]
        try:
            self.path.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise InputError(f"cannot create {self.path}: {error.strerror}") from None
        with self.locked():
            tokenized = set(self.corpora.glob("*"))
            try:
                yield
            except InputError:
                added = set(self.corpora.glob("*")) - tokenized
                for path in [*added, *(new if not self.manifest_file.exists() else [])]:
                    if path.is_dir():
                        shutil.rmtree(path, ignore_errors=True)
                    else:
                        path.unlink(missing_ok=True)
                raise

    def refuse_if_foreign(self) -> None:
        """Without a manifest, files of these names are somebody else's."""
        for path in (self.results, self.report, self.figures, self.path / "runs", self.path / "measurements"):
            if path.exists() and not self.manifest_file.exists():
                kind = self.manifest_file.stem
                raise InputError(f"{self.path} is no {kind} but holds {path.name}. Choose another --out.")

    def manifest(self) -> dict[str, Any]:
        return read_versioned(self.manifest_file)

    def write_manifest(self, manifest: dict[str, Any]) -> None:
        write_json(self.manifest_file, {**manifest, "format": FORMAT})


class ProbeFolder(ResultFolder):
    """The measurements of one pretrained model on one corpus."""

    manifest_name = "probe.json"

    def measurement(self, settings: Any) -> Path:
        return self.path / "measurements" / f"{digest(settings)}.json"


class StudyFolder(ResultFolder):
    """Methods × seeds, with their runs and everything made from them."""

    manifest_name = "study.json"

    @classmethod
    def open(cls, path: str | Path) -> "StudyFolder":
        study = cls(Path(path).expanduser())
        if study.manifest_file.is_file():
            return study
        if inside := sorted(file.parent for file in study.path.glob("*/study.json")):
            raise InputError(f"{path} holds several studies. Name one: {', '.join(map(str, inside))}")
        raise InputError(
            f"{path} is not a study: " + ("it has no study.json" if study.path.exists() else "no such folder")
        )

    @classmethod
    def around(cls, run: RunFolder) -> "StudyFolder | None":
        home = run.path.resolve().parent
        study = cls(home.parent)
        return study if home.name == "runs" and study.manifest_file.is_file() else None

    def run(self, name: str) -> RunFolder:
        if Path(name).name != name or name in ("", ".."):
            raise InputError(f"{self.manifest_file} is damaged: {name!r} is not a run's name")
        return RunFolder(self.path / "runs" / name)

    def runs(self) -> dict[str, RunFolder]:
        methods = self.manifest()["methods"].values()
        return {entry["run"]: self.run(entry["run"]) for method in methods for entry in method["runs"]}
