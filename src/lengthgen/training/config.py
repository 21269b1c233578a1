"""The `[train]` section."""

import math
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from lengthgen.config.spec import Count, Fraction, Length, Lengths, Natural, Positive, Spec
from lengthgen.errors import InputError


class SelectConfig(Spec):
    """The options of `train.select`."""

    length: Length
    """The length of the validation examples."""
    by: Literal["loss", "score"] = "loss"
    """Keep the weights with the lowest loss, as in the coupling paper's code, or the best score and then loss."""
    every: Count | None = None
    """Steps between comparisons. By default a fiftieth of all steps."""
    examples: Length = 100
    """Examples per comparison."""


class CurriculumConfig(Spec):
    """The options of `train.curriculum`."""

    start: Length
    """The length of the longest example at the first step."""
    until: Annotated[float, Field(gt=0, lt=1)] = 0.5
    """The share of the steps over which the longest length rises evenly to the training length."""

    def longest_at(self, step: int, steps: int, train_length: int) -> int:
        """The longest example of the step that follows `step` finished ones. Each length gets as many steps."""
        return min(self.start + int((train_length - self.start) * step / (self.until * steps)), train_length)


def _table_or_key(config: type[Spec], key: str) -> BeforeValidator:
    """Accept a table of options, the value of its main key alone, or false for none."""

    def read(value: Any) -> Any:
        if value is None or value is False:
            return None
        if isinstance(value, config):
            return value
        return config.read(value if isinstance(value, dict) else {key: value})

    return BeforeValidator(read)


class TrainConfig(Spec):
    """The options of training."""

    steps: Count = 2000
    """Optimizer steps."""
    batch_size: Length = 64
    """Examples per step."""
    accumulate: Count = 1
    """Parts in which a batch is computed, to save memory. The gradient is the whole batch's, also under dropout."""
    examples: Count | None = None
    """Train on a fixed pool of this many examples, in a new order each epoch. By default every batch is fresh."""
    hard_share: Fraction = 0.0
    """The share of examples that are drawn as the hard tests are, at the training lengths."""
    curriculum: Annotated[CurriculumConfig | None, _table_or_key(CurriculumConfig, "start")] = None
    """Start with examples up to this length, and raise it over the first half of the steps. Or a table of options."""
    optimizer: Any = "adamw"
    """A kind of optimizer or a class of your own, or a table with `kind` and its options."""
    learning_rate: Positive | None = None
    """The peak learning rate. By default 0.32 / model.width, and at most 0.005."""
    betas: Annotated[list[Annotated[float, Field(ge=0, lt=1)]], Field(min_length=2, max_length=2)] = [0.9, 0.999]
    """AdamW's averaging rates, also for the weights that Muon leaves to it."""
    weight_decay: Annotated[float, Field(ge=0)] = 0.0
    """Weight decay on the Transformer's matrices; never on norms, biases, the token table or an encoding's weights."""
    clip: Annotated[float, Field(ge=0)] = 1.0
    """The largest gradient norm. 0 turns clipping off."""
    warmup: Natural | None = None
    """Steps over which the learning rate rises. By default 1% of all steps."""
    schedule: Literal["cosine", "linear", "constant"] = "cosine"
    """How the learning rate falls after the warmup."""
    final_rate: Fraction = 0.1
    """The last learning rate, as a share of the peak."""
    precision: Literal["auto", "fp32", "bf16"] = "auto"
    """bf16 means autocast. "auto" is bf16 on CUDA and fp32 elsewhere. Evaluation is always in fp32."""
    select: Annotated[SelectConfig | None, _table_or_key(SelectConfig, "length")] = None
    """Keep the weights that are best on validation examples of this length, not the last. Or a table of options."""
    start_from: Annotated[str, Field(min_length=1)] | None = None
    """A run whose weights training starts from. {seed} in its path is each run's init seed. Or "method:NAME"."""
    compile: bool = False
    """Compile the model's forward and backward pass with torch.compile. On a CPU that needs a C++ compiler."""
    stack: Annotated[int, Field(ge=1, le=1024)] = 1
    """Train up to this many seeds at once, as one model. Each run is what it would be alone, up to rounding."""
    checkpoint_every: Count = 500
    """Steps between saves."""
    threads: Annotated[int, Field(ge=1, le=1024)] | None = None
    """CPU threads per run. By default the cores divided among the study's runs, or one thread for a small model."""
    track_lengths: Lengths | None = None
    """Lengths to score during training, for curves only. Nothing is ever selected or sized by these scores."""
    track_every: Count | None = None
    """Steps between the scores at track_lengths, and those of eval.forecast. By default a twentieth of all steps."""
    track_examples: Length = 100
    """Examples per tracked length."""
    tensorboard: bool = False
    """Also write the training log as TensorBoard events, in each run's folder."""

    @model_validator(mode="after")
    def _check_curriculum(self) -> Self:
        if self.curriculum is not None and self.examples is not None:
            raise InputError("its batches change with the step, so train.examples cannot repeat them", "curriculum")
        return self

    def is_due(self, step: int, times: int, every: int | None = None) -> bool:
        """Whether something is due after this step: at the end, and `every` so many steps or else so many `times`."""
        return step >= self.steps or step % (every or max(self.steps // times, 1)) == 0

    def rate_at(self, step: int) -> float:
        """The learning rate of the step that follows `step` finished ones."""
        assert self.learning_rate is not None
        warmup = self.steps // 100 if self.warmup is None else self.warmup
        if step < warmup:
            return self.learning_rate * (step + 1) / warmup
        done = (step - warmup) / max(self.steps - 1 - warmup, 1)
        left = {"cosine": (1 + math.cos(math.pi * done)) / 2, "linear": 1 - done, "constant": 1.0}[self.schedule]
        return self.learning_rate * (self.final_rate + (1 - self.final_rate) * left)
