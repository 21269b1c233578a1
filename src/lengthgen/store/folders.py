"""Where everything lies in the folder of a study or a probe."""

import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Generic, TypeVar

from lengthgen.errors import DamagedError, DifferentStudyError, InputError
from lengthgen.store.files import FORMAT, read_versioned, write_checked
from lengthgen.store.locks import locked
from lengthgen.store.records import dump_record, load_record
from lengthgen.store.run_folder import TRIALS, RunFolder, home_of
from lengthgen.store.study_records import MethodRecord, RunEntry, StudyManifest

M = TypeVar("M")
REBUILD = "Run the study again to rebuild it: its runs are kept."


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
        self.tables = path / "tables"
        self.corpora = path / "corpus"
        self.lock_file = path / "study.lock"

    def locked(self, wait: float = 0.5) -> Any:
        return locked(self.lock_file, wait)

    @contextmanager
    def claimed(self, wait: float = 0.5) -> Iterator[None]:
        """Create the folder and hold its lock. If the input is refused, leave the folder as it was found."""
        if self.path.exists() and not self.path.is_dir():
            raise InputError(f"{self.path} is a file. Name a folder for --out.")
        new = [path for path in (self.path, self.lock_file, self.corpora) if not path.exists()]
        try:
            self.path.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise InputError(f"cannot create {self.path}: {error.strerror}") from None
        with self.locked(wait):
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
        write_checked(self.manifest_file, {**dump_record(manifest), "format": FORMAT})


class StudyFolder(ResultFolder[StudyManifest]):
    """The folder of a study: its runs, and everything made from them."""

    manifest_name = "study.json"
    manifest_type = StudyManifest

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self.home = home_of(path)
        """This folder, or for one of trials the study that they serve. The two share their corpora and their jobs."""
        self.holds_trials = self.home != path
        self.jobs, self.corpora = self.home.resolve() / "slurm", self.home / "corpus"

    def trials(self) -> "StudyFolder":
        """The folder of the study's tuning trials, which are a study of their own."""
        folder = StudyFolder(self.path / TRIALS)
        folder.home, folder.holds_trials, folder.jobs, folder.corpora = self.path, True, self.jobs, self.corpora
        return folder

    @classmethod
    def open(cls, path: str | Path) -> "StudyFolder":
        study = cls(Path(path).expanduser())
        if study.manifest_file.is_file():
            return study
        if study.stored_runs():
            raise DamagedError(f"{study.manifest_file} is missing. {REBUILD}")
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

    def manifest(self) -> StudyManifest:
        try:
            return super().manifest()
        except DamagedError as error:
            raise DamagedError(f"{error}. {REBUILD}") from None

    def stored_runs(self) -> dict[str, RunFolder]:
        """Every run that lies in the folder and has a config, whatever the manifest says."""
        return {file.parent.name: RunFolder(file.parent) for file in sorted(self.path.glob("runs/*/config.json"))}

    def run(self, name: str) -> RunFolder:
        if Path(name).name != name or name in ("", ".."):
            raise InputError(f"{self.manifest_file} is damaged: {name!r} is not a run's name")
        return RunFolder(self.path / "runs" / name)

    def runs(self) -> dict[str, RunFolder]:
        methods = self.manifest().methods.values()
        return {entry.run: self.run(entry.run) for method in methods for entry in method.runs}

    def require_own_runs(self, methods: Mapping[str, MethodRecord]) -> None:
        """Refuse a folder in which a run's config or weights are not those that the methods' results stand for."""
        for record in methods.values():
            for entry in record.runs:
                run = self.run(entry.run)
                require_same_run(run, record, entry)
                require_own_weights(run)


def trial_path(run: str) -> str:
    """The path of a trial's run, from the folder of the study that it serves."""
    return f"{TRIALS}/runs/{run}"


def require_same_run(run: RunFolder, record: MethodRecord, entry: RunEntry) -> None:
    """Refuse a trained run whose own config names other seeds or another training than the study's."""
    if not (run.config_file.exists() and (run.holds_results() or run.score_files())):
        return
    try:
        config = run.config()
    except DamagedError as error:
        raise DamagedError(f"{error}. {REBUILD}") from None
    difference = config.setup.difference(record.setup) or config.other_import(record)
    if (config.init_seed, config.data_seed) != (entry.init_seed, entry.data_seed):
        difference = f"init seed {config.init_seed} and data seed {config.data_seed}"
    if difference is not None:
        raise DifferentStudyError(
            f"{run.config_file} is that of a different study's run: it was trained with {difference}. "
            "Nothing was changed; move the run out of this folder."
        )


def require_own_weights(run: RunFolder) -> None:
    if run.has_other_weights():
        raise InputError(
            f"{run.weights} is not the file that this run's training made, so the run's scores do not belong to it. "
            "Nothing was changed. Put the right file back, or delete this one and run the study to train again."
        )
