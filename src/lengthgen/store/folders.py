"""Where everything lies in the folder of a study or a probe."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Generic, TypeVar

from lengthgen.errors import InputError
from lengthgen.store.files import FORMAT, digest, locked, read_json, read_versioned, write_json
from lengthgen.store.probe_records import Measurement, ProbeManifest
from lengthgen.store.records import dump_record, load_record
from lengthgen.store.run_folder import RunFolder
from lengthgen.store.study_records import StudyManifest

M = TypeVar("M")


class ResultFolder(Generic[M]):
    """A folder with a manifest, a lock and a report: a study or a probe."""

    manifest_name: str
    manifest_type: type[M]

    def __init__(self, path: Path) -> None:
        self.path = path
        self.manifest_file = path / self.manifest_name
        self.results = path / "results.csv"
        self.report = path / "report.html"
        self.figures = path / "figures"
        self.corpora = path / "corpus"
        self.lock_file = path / "study.lock"

    def locked(self) -> Any:
        return locked(self.lock_file, wait=0.5)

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
        """Refuse a folder that has our files' names but no manifest, since they are somebody else's."""
        for path in (self.results, self.report, self.figures, self.path / "runs", self.path / "measurements"):
            if path.exists() and not self.manifest_file.exists():
                kind = self.manifest_file.stem
                raise InputError(f"{self.path} is no {kind} but holds {path.name}. Choose another --out.")

    def manifest(self) -> M:
        return load_record(self.manifest_type, read_versioned(self.manifest_file), self.manifest_file)

    def write_manifest(self, manifest: M) -> None:
        write_json(self.manifest_file, {**dump_record(manifest), "format": FORMAT})


class ProbeFolder(ResultFolder[ProbeManifest]):
    """The folder of a probe: the measurements of one pretrained model on one corpus."""

    manifest_name = "probe.json"
    manifest_type = ProbeManifest

    def measurement_file(self, settings: Any) -> Path:
        """The file of the measurement that depends on just these settings."""
        return self.path / "measurements" / f"{digest(settings)}.json"

    def measurement(self, settings: Any) -> Measurement:
        file = self.measurement_file(settings)
        return Measurement.load(read_json(file), file)

    def write_measurement(self, settings: Any, measurement: Measurement) -> None:
        write_json(self.measurement_file(settings), measurement.dump(), durable=False)


class StudyFolder(ResultFolder[StudyManifest]):
    """The folder of a study: its runs, and everything made from them."""

    manifest_name = "study.json"
    manifest_type = StudyManifest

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
        """The study that a run lies in, if it lies in one."""
        home = run.path.resolve().parent
        study = cls(home.parent)
        return study if home.name == "runs" and study.manifest_file.is_file() else None

    def run(self, name: str) -> RunFolder:
        if Path(name).name != name or name in ("", ".."):
            raise InputError(f"{self.manifest_file} is damaged: {name!r} is not a run's name")
        return RunFolder(self.path / "runs" / name)

    def runs(self) -> dict[str, RunFolder]:
        methods = self.manifest().methods.values()
        return {entry.run: self.run(entry.run) for method in methods for entry in method.runs}
