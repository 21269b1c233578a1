"""The records that say what a study is: its manifest, study.json, and each run's config.json."""

from dataclasses import dataclass
from typing import Any, Self

from lengthgen.errors import shorten
from lengthgen.store.records import optional

Imports = dict[str, dict[str, str]]
"""For each of the user's files that a study names, the digest of each other file that it imports or reads."""
OPERATIONAL = {"checkpoint_every", "threads", "accumulate", "tensorboard", "compile", "stack"}
"""The `[train]` keys that change how a run is carried out, and its weights by rounding at most."""
TRACKING = {"track_lengths", "track_every", "track_examples"}
"""The `[train]` keys that add to a run's log, and leave its weights as they are."""
CORPUS_SOURCES = {"path", "field", "tokenizer", "test_path", "prompt_field", "answer_field", "length_field"}
"""The `[task]` keys that say where a corpus comes from. A corpus is known by its tokens, wherever it lies."""
INHERITED_CHOICE = "first weights that were chosen on"
"""How a note begins which says that a run starts from weights that were selected or tuned."""
_PRESENTATION = {
    *("train_length", "min_length", "one_length", "leading_zeros", "spaces", "zero_pad", "reverse", "index_hints"),
    *("hint_symbols", "wrap_hints", "mirror_ids", "multiplier_first", "row_marks"),
    *("test_hints", "extra_zero", "equals_at_answer", "decoy_hints", "validation"),
}
"""The `[task]` keys that say how problems are drawn in training or written, and not which problems are tested."""


@dataclass
class TrainingRecord:
    """A `TrainingSpec` as it is stored."""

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
    weighting: dict[str, Any] = optional(lambda: {"kind": "softmax"})
    per_layer: list[dict[str, Any]] = optional(list)

    def study_keys(self) -> dict[str, Any]:
        """The resolved keys, as a method's table in a study file would hold them."""
        keys = ("task", "ids", "encoding", "pattern", "weighting", "per_layer", "model", "train")
        return {key: getattr(self, key) for key in keys}

    def choices(self) -> list[Any]:
        """Every kind or table in it that could name a file of the user's."""
        layers = [value for entry in self.per_layer for value in entry.values()]
        named = [self.task, *self.parts().values(), self.ids, self.encoding, self.pattern, self.weighting, *layers]
        named += filter(None, (self.model.get("kind"), self.model.get("block")))
        return [choice for value in named for choice in (value if isinstance(value, list) else [value])]

    def parts(self) -> dict[str, Any]:
        """The kinds or tables of a mixture's tasks."""
        return self.task["parts"] if self.task["kind"] == "mixture" else {}

    def difference(self, other: "TrainingRecord") -> str | None:
        """Name something that makes the weights of two records differ. Keys that only one of them has do not count."""
        return _difference(self._decisive(), other._decisive(), "")

    def _decisive(self) -> dict[str, Any]:
        ignored = {"train": OPERATIONAL | TRACKING, "task": CORPUS_SOURCES if self.data else set()}
        tables: dict[str, Any] = self.study_keys() | {"corpus": self.data.get("digest"), "code": self.code}
        for name, keys in ignored.items():
            tables[name] = {key: value for key, value in tables[name].items() if key not in keys}
        return tables


def _difference(own: Any, other: Any, key: str) -> str | None:
    if isinstance(own, dict) and isinstance(other, dict):
        parts = [(own[name], other[name], f"{key}.{name}") for name in own if name in other]
    elif isinstance(own, list) and isinstance(other, list) and len(own) == len(other):
        parts = [(first, second, key) for first, second in zip(own, other, strict=True)]
    else:
        return None if own == other else f"{key[1:]} = {shorten(repr(own))}, not {shorten(repr(other))}"
    return next(filter(None, (_difference(*part) for part in parts)), None)


@dataclass(frozen=True)
class RunEntry:
    """One run of a method: its seeds, and the name of its folder."""

    init_seed: int
    data_seed: int
    run: str

    @classmethod
    def named(cls, stem: str, init: int, data: int) -> Self:
        """The entry of a run in the folder that a study gives it."""
        return cls(init, data, f"{stem}-seed{init}" if init == data else f"{stem}-init{init}-data{data}")


@dataclass
class TrialRun:
    """One run of a trial, with its headline score and its number of examples at each length."""

    init_seed: int
    data_seed: int
    run: str
    scores: list[tuple[int, float | None, int | None]]
    """The score is None where the run diverged or was out of range."""


@dataclass
class Trial:
    """One setting that tuning has tried."""

    values: dict[str, Any]
    """By dotted key."""
    runs: list[TrialRun]


@dataclass
class TuningRecord:
    """How a method's settings were chosen."""

    asked: dict[str, Any]
    """The resolved `[tune]` keys."""
    lengths: list[int]
    """The lengths of the validation examples that decided."""
    trials: list[Trial]
    chosen: int
    """The place of the winner in `trials`."""

    @property
    def values(self) -> dict[str, Any]:
        return self.trials[self.chosen].values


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
    imports: Imports = optional(dict)
    checked: str = optional(str)
    """A digest of all that its plug-ins were checked with, once they have passed."""
    swept_from: str = optional(str)
    """The method of the study file that a sweep or the suite has made this one of."""
    swept: dict[str, Any] = optional(dict)
    """Its value of each swept key."""
    suite: str = optional(str)
    """The entry of the study's suite that it runs on."""
    tuning: TuningRecord | None = optional()
    caption: str = optional(str)
    """The user's own words for the tables that show it."""
    judged: list[dict[str, Any]] = optional(list)
    """For a mixture, the resolved `[task]` keys of each part that its headline scores are the mean of."""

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

    @property
    def select(self) -> dict[str, Any] | None:
        return self.setup.train.get("select")

    @property
    def shifts(self) -> dict[str, dict[str, Any]]:
        """The task's options that each shifted test changes."""
        return self.settings["exam"].get("shifts", {})

    def value_of(self, key: str) -> Any:
        """The number, word or flag that a dotted key has, or None. A choice is named as swept, or by its kind."""
        value: Any = self.setup.study_keys() | {"eval": self.eval}
        for name in key.split("."):
            value = value.get(name) if isinstance(value, dict) else None
            value = value[0] if name == "encoding" and isinstance(value, list) and len(value) == 1 else value
        if isinstance(value, bool | int | float | str):
            return value
        return self.swept.get(key, value.get("kind") if isinstance(value, dict) else None)

    def has_same_targets(self, other: "MethodRecord") -> bool:
        """Whether two methods' scores can share a table.

        On text they must be scored on the same tokens, and on any other task have the same shifted tests and
        the same file, if any.
        """
        first, second = (
            (record.setup.data.get("digest"), record.settings["exam"], *map(record.setup.task.get, ("held_out", "bos")))
            for record in (self, other)
        )
        return self.metric == other.metric and (
            first == second if self.metric == "perplexity" else (self.shifts, first[0]) == (other.shifts, second[0])
        )

    def has_same_task(self, other: "MethodRecord") -> bool:
        """Whether two methods are tested on the same problems, however those are written."""
        ignored = _PRESENTATION | (CORPUS_SOURCES if self.setup.data else set())
        tasks = [
            sorted(each.judged or [each.setup.task], key=lambda task: str(task.get("kind"))) for each in (self, other)
        ]
        return (
            self.has_same_targets(other)
            and len(tasks[0]) == len(tasks[1])
            and all(a[key] == b[key] for a, b in zip(*tasks, strict=True) for key in (a.keys() & b) - ignored)
        )


@dataclass
class StudyManifest:
    """The contents of study.json."""

    name: str
    methods: dict[str, MethodRecord]
    tuning: list[str] = optional(list)
    """The methods whose trials have not yet chosen their settings."""


@dataclass
class StartRecord:
    """The run that another starts from."""

    run: str
    weights_sha256: str
    steps: int
    """All that its weights have been trained for."""
    notes: list[str]
    """What a reader of the report should know of it."""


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
    fingerprint: str = optional(str)
    """A digest of its training and its seeds, which its checkpoints repeat."""
    imports: Imports = optional(dict)
    """What the plug-ins that it was trained with turned out to use while it ran."""
    start: StartRecord | None = optional()

    @property
    def setup(self) -> TrainingRecord:
        """The training that all its methods share."""
        return next(iter(self.methods.values())).setup

    def other_import(self, record: MethodRecord) -> str | None:
        """Name a file that this run's training used in another version than the method's record has."""
        for imports in (self.imports, next(iter(self.methods.values())).imports):
            for name in record.setup.code:
                for file, known in imports.get(name, {}).items():
                    if record.imports.get(name, {}).get(file, known) != known:
                        return f"another version of {file}, which {name} uses"
        return None
