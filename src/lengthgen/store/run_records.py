"""The records that a run stores about its training and its measurements."""

from dataclasses import KW_ONLY, dataclass, field
from statistics import fmean
from typing import Any, Literal

from lengthgen.store.forecast_records import MethodForecast


@dataclass
class Mistake:
    """A wrong response, up to its first wrong token."""

    prompt: str
    agreed: str
    expected: str
    written: str
    place: int
    of: int
    hard: bool


@dataclass
class PlaceCounts:
    """A test's answer tokens by their place in the answer, in groups of `width` places."""

    width: int
    tokens: list[int]
    wrong: list[int]


@dataclass
class PositionBin:
    """The mean loss of predictions made after seeing from `first` to `last` tokens."""

    first: int
    last: int
    loss: float
    tokens: int


@dataclass
class DiagnosisRecord:
    """One model's receptive field and attention statistics at one length. Its curves are sampled at `steps`."""

    tokens: int
    examples: int
    skip_first: bool
    fields: dict[str, int]
    """The fewest recent tokens that hold "50", "90" and "99" percent of the gradient."""
    first_token_share: float
    theoretical_field: int
    resolution: list[list[float]]
    """By layer and head."""
    reading: str
    steps: list[int]
    cumulative_gradient: list[float | None]
    mean_score: list[list[float | None]]
    """By layer."""
    entropy: list[list[float | None]]
    """By layer."""
    _: KW_ONLY
    layers: list[int] = field(default_factory=list)
    """The numbers of those layers, if some have no attention."""

    @property
    def layer_numbers(self) -> list[int]:
        return self.layers or list(range(1, len(self.resolution) + 1))

    @property
    def mean_resolution(self) -> float:
        return fmean(value for layer in self.resolution for value in layer)


@dataclass
class HeadWeights:
    """One head's attention weights, by query and key. Layers and heads count from 1."""

    layer: int
    head: int
    weights: list[list[float]]


@dataclass
class AttentionMaps:
    """The attention weights of the first heads on one example, with its tokens and IDs."""

    tokens: list[str]
    ids: list[list[int]]
    heads: list[HeadWeights]


@dataclass
class RunDiagnosis(DiagnosisRecord):
    """A trained run's diagnosis, with the request that it answers."""

    examples_asked: int
    maps: AttentionMaps | None


@dataclass
class Counterexample:
    """A short problem on which a model is wrong, or right by too small a margin."""

    problem: str
    expected: str
    decoded: str


@dataclass
class Certificate:
    """The outcome of running a model on every context: a claim with its assumptions, or a counterexample."""

    certified: bool
    contexts: int
    failing_contexts: int
    smallest_margin: float
    required_margin: float
    rounding: float
    """The largest difference between the logits in float32 and in float64."""
    window: dict[str, int]
    counterexample: Counterexample | None = None
    claim: str = ""
    assumptions: list[str] = field(default_factory=list)
    method: str = ""
    task: dict[str, Any] = field(default_factory=dict)
    weights_sha256: str = ""
    of_found_rule: bool = False
    """Whether the certificate says only that the model follows a rule found in pairs, which may not be the task's."""

    @property
    def scope(self) -> str:
        return "to follow the found rule" if self.of_found_rule else "for every length"


@dataclass
class LengthScores:
    """One model's scores at one length."""

    length: int
    second_length: int | None = None
    metrics: dict[str, int | float] = field(default_factory=dict)
    examples: dict[str, int] = field(default_factory=dict)
    out_of_range: str | None = None
    """Why the model cannot take this length at all."""
    baseline: float | None = None
    """The headline metric of a model that ignores context."""
    mistakes: list[Mistake] = field(default_factory=list)
    positions: list[PositionBin] = field(default_factory=list)
    places: PlaceCounts | None = None
    diagnosis: RunDiagnosis | None = None
    not_finite: bool = False
    """Some of the model's outputs were NaN or infinite. They count as the worst possible."""
    loss: float | None = None
    """On validation examples of an algorithmic task, the mean loss of a token. It decides between equal scores."""
    stretches: list[float] = field(default_factory=list)
    """On text, the mean loss on the fixed targets in each of a few consecutive stretches of the documents."""
    longest: int | None = None
    """The length of the longest example, where a test takes a bin of lengths and no example has its full length."""
    too_close: bool = False
    """The examples do not show on which side of `eval.threshold` the exact match lies."""

    def add(self, metric: str, value: float, examples: int) -> None:
        self.metrics[metric], self.examples[metric] = value, examples


@dataclass
class RunForecast:
    """A trained run's forecast, with the request that it answers."""

    lengths: list[int]
    tolerance: float
    forecast: MethodForecast


@dataclass
class RunScores:
    """All that was measured on one run under one set of evaluation settings, and apart from that its forecasts."""

    settings: dict[str, Any]
    cells: dict[tuple[int, int | None], LengthScores] = field(default_factory=dict)
    certificate: Certificate | None = None
    forecasts: list[RunForecast] = field(default_factory=list)
    """Methods that share these scores may ask for different forecasts."""

    def forecast(self, lengths: list[int], tolerance: float) -> MethodForecast | None:
        answers = (each.forecast for each in self.forecasts if (each.lengths, each.tolerance) == (lengths, tolerance))
        return next(answers, None)


@dataclass
class ScoresFile:
    """`RunScores` as they are stored, with the cells in a list."""

    settings: dict[str, Any]
    cells: list[LengthScores]
    certificate: Certificate | None
    weights_sha256: str
    """The weights that were measured."""
    forecasts: list[RunForecast] = field(default_factory=list)


@dataclass
class LogEntry:
    """One line of a run's training log."""

    step: int
    loss: float
    """The mean since the entry before."""
    learning_rate: float
    scores: dict[str, float] = field(default_factory=dict)
    """The headline metric at each tracked length."""
    validation: tuple[float, float] | None = None
    """The headline metric and the loss, where `train.select` has measured them."""
    kept: bool = False
    """These weights were the best so far, by `train.select`."""
    forecasts: dict[str, float] = field(default_factory=dict)
    """With `eval.forecast`: the forecast change in loss at some lengths. It was not measured."""


@dataclass
class TrainingOutcome:
    """The contents of training.json: what a finished training made, and how. The log and the status repeat parts."""

    weights_sha256: str
    seconds: float
    log: list[LogEntry]
    threads: int
    versions: dict[str, str]
    device: str


RunState = Literal["waiting", "queued", "training", "evaluating", "stopped", "done", "diverged", "failed"]


@dataclass
class RunStatus:
    """Where a run stands."""

    state: RunState = "waiting"
    step: int = 0
    loss: float | None = None
    seconds: float = 0.0
    """The time spent training so far."""
    detail: str = ""
    """The cause of a failure, or what is being scored."""

    @property
    def ended(self) -> bool:
        return self.state in ("done", "diverged", "failed")

    @property
    def active(self) -> bool:
        return self.state in ("training", "evaluating")
