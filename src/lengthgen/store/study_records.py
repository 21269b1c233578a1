"""The records that say what a study is: its manifest, study.json, and each run's config.json."""

from dataclasses import dataclass
from typing import Any

from lengthgen.store.records import optional


@dataclass
class TrainingRecord:
    """A `TrainingSpec` as it is stored. The first six fields are the resolved keys of a study file."""

    task: dict[str, Any]
    ids: dict[str, Any]
    encoding: list[dict[str, Any]]
    pattern: dict[str, Any]
    model: dict[str, Any]
    train: dict[str, Any]
    data: dict[str, Any]
    """What the task found in the user's files."""
    levels: int
    extent: dict[str, Any]
    """The fields of `StudySizes`."""
    code: dict[str, str]
    """The digest of each of the user's files."""

    def study_keys(self) -> dict[str, Any]:
        """The resolved keys, as a method's table in a study file would hold them."""
        return {key: getattr(self, key) for key in ("task", "ids", "encoding", "pattern", "model", "train")}


@dataclass(frozen=True)
class RunEntry:
    """One run of a method: its seeds, and the name of its folder."""

    init_seed: int
    data_seed: int
    run: str


@dataclass
class MethodRecord:
    """All that is needed to load a method's runs and to report on them."""

    setup: TrainingRecord
    eval: dict[str, Any]
    """The resolved `[eval]` keys."""
    settings: dict[str, Any]
    """What its scores depend on. Their file is named by a digest of this."""
    sizes: list[tuple[int, int | None]]
    """The length and the second length of each test."""
    metric: str
    unit: str
    second_unit: str | None
    parameters: int
    warnings: list[str]
    notes: list[str]
    stem: str = optional(str)
    """The start of its runs' names. Methods with one stem share their runs."""
    sized_for: dict[str, Any] = optional(dict)
    """The fields of the `InputBounds` that its tables and ID ranges were sized for."""
    runs: list[RunEntry] = optional(list)
    """Its runs. Only the study's manifest lists them."""

    @property
    def train_length(self) -> int:
        return self.setup.task["train_length"]

    @property
    def train_tokens(self) -> int:
        return self.setup.extent["train_tokens"]

    @property
    def steps(self) -> int:
        return self.setup.train["steps"]

    @property
    def threshold(self) -> float:
        return self.eval["threshold"]

    @property
    def tolerance(self) -> float:
        return self.eval["tolerance"]

    def has_same_targets(self, other: "MethodRecord") -> bool:
        """Whether two methods on text are scored on the same tokens."""
        first, second = (
            (record.setup.data, record.settings["exam"], [record.setup.task.get(key) for key in ("held_out", "bos")])
            for record in (self, other)
        )
        return first == second


@dataclass
class StudyManifest:
    """The contents of study.json."""

    name: str
    methods: dict[str, MethodRecord]


@dataclass
class RunConfig:
    """The contents of a run's config.json."""

    init_seed: int
    data_seed: int
    threads: int
    versions: dict[str, str]
    origin: str
    """The folder that the study file's paths are relative to."""
    methods: dict[str, MethodRecord]
    """The methods that share this run's training."""
    device: str = optional(str)
    """What it was trained on, once training has begun."""
