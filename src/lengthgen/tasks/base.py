"""What the trainer and a study need from any task."""

from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Self

from numpy.random import Generator

from lengthgen.config.spec import Spec
from lengthgen.errors import InputError
from lengthgen.ids import InputBounds
from lengthgen.tasks.sequences import Sequences


class Size(NamedTuple):
    """A test's length in the task's unit, and its second length if the task has two."""

    length: int
    second: int | None = None

    def __str__(self) -> str:
        return f"{self.length:,}" if self.second is None else f"{self.length:,} × {self.second:,}"


class DataSource:
    """A stream of training batches."""

    config: Any

    unit: str = "symbols"
    """What a length counts."""
    second_unit: ClassVar[str | None] = None
    """What a second length counts, if there is one."""
    packs: bool = False
    """Whether training uses `packed_batch`."""
    _separator: str = ""

    def __init__(self, config: Spec) -> None:
        self.config = config

    def prepare(self, origin: Path, shelf: Path) -> dict[str, Any]:
        """Read the user's files, whose paths start at `origin`, and return what a run should store about them.

        `shelf` is the study's folder for what is derived from them.
        """
        return {}

    def reopen(self, facts: dict[str, Any], origin: Path, shelf: Path) -> None:
        """Open the same data again. `facts` is what `prepare` returned."""

    @property
    def vocabulary(self) -> int:
        raise NotImplementedError

    def footprint(self, size: Size | None) -> InputBounds:
        """The bounds of the inputs of a test of this size, or of training for None."""
        raise NotImplementedError

    def least_tokens(self, size: Size) -> int:
        """A lower bound on the tokens of a test of this size, known before any example is made."""
        return size.length

    def training_batch(self, rng: Generator, count: int) -> Sequences:
        raise NotImplementedError

    def packed_batch(self, rng: Generator, rows: int) -> Sequences:
        """Draw examples whose inputs, one after another, fill this many rows of the training length exactly."""
        raise NotImplementedError

    def up_to(self, length: int) -> Self:
        """The same task with a shorter training length, for a curriculum."""
        raise NotImplementedError

    def _config_up_to(self, length: int) -> Any:
        options = self.config.model_dump() | {"train_length": length}
        return type(self.config).read(
            options | {"min_length": length} if options.get("min_length", 0) > length else options
        )

    def pads(self) -> bool:
        """Whether the inputs of training may differ in length."""
        return True

    def mixed_batch(self, rng: Generator, count: int, hard_share: float) -> Sequences:
        """Draw a training batch of which this share, on average, are hard examples of one training length."""
        raise InputError("this task has no hard examples", "train.hard_share")

    def spell(self, tokens: Any) -> list[str]:
        """Write each token as text."""
        raise NotImplementedError


def join_tokens(task: DataSource, tokens: Any) -> str:
    """Write tokens as one text. A task whose symbols are words gets spaces between them."""
    return task._separator.join(task.spell(tokens))
