"""What the trainer and a study need from any task."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Self

from numpy.random import Generator

from lengthgen.config.spec import Spec
from lengthgen.data.cache import Record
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
    location_keys: ClassVar[frozenset[str]] = frozenset()
    """The options that only say where the user's data lies. Data is known by its digest, wherever it lies."""
    presentation_keys: ClassVar[frozenset[str]] = frozenset()
    """The options that say how problems are drawn in training or written, and not which problems are tested."""
    reserves_validation: ClassVar[bool] = False
    """Whether the task has a `validation` option, which tuning must turn on."""
    validation_changes_tests: ClassVar[bool] = False
    """Whether that option takes examples out of the tests too."""
    needs_certificate: ClassVar[bool] = False
    """Whether a model's scores mean nothing without a certificate."""
    repairs: Sequence[str] = ()
    """A sentence for each damaged file in the cache that `prepare` made again."""
    _separator: str = ""
    """What stands between tokens that are written as one text."""

    def __init__(self, config: Spec) -> None:
        self.config = config

    # The user's data.

    def prepare(self, origin: Path, cache: Path) -> Record:
        """Read the user's files, whose paths start at `origin`, and return the record that a run stores about them.

        `cache` is the study's folder for what is derived from those files.
        """
        return {}

    def reopen(self, record: Record, origin: Path, cache: Path) -> None:
        """Open the data for which `prepare` returned `record`."""

    def reading_notices(self) -> list[str]:
        """Sentences on the files that `prepare` skipped, or read in another encoding than UTF-8."""
        return []

    def data_warnings(self, longest: int, coupled: bool) -> list[str]:
        """Sentences on faults in the data that would make scores say less than they seem to.

        `longest` is the longest test length. `coupled` says that the model is given the task's own IDs.
        """
        return []

    @classmethod
    def describe_change(cls, before: Record, now: Record) -> str:
        """Say how two results of `prepare` differ, in words that follow "was trained with"."""
        return "data that has changed since"

    @classmethod
    def may_overlap(cls, source_options: dict[str, Any], options: dict[str, Any]) -> bool:
        """Whether training under `source_options` may use examples that `options` keeps for tests, on the same data."""
        return False

    # What the options mean.

    def tested_problems(self) -> list[dict[str, Any]]:
        """The options that decide which problems are tested, as JSON data: one table for each task that is judged."""
        return [self.config.model_dump(mode="json", exclude=self.location_keys | self.presentation_keys)]

    def longest_trained(self) -> int:
        """The longest length that training reaches."""
        return self.config.train_length

    # Examples.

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
        if options.get("min_length", 0) > length:
            options["min_length"] = length
        return type(self.config).read(options)

    def pads(self) -> bool:
        """Whether the inputs of training may differ in length."""
        return True

    def mixed_batch(self, rng: Generator, count: int, hard_share: float) -> Sequences:
        """Draw a training batch of which this share, on average, are hard examples of one training length."""
        raise InputError("this task has no hard examples", "train.hard_share")

    def encode_input(self, text: str) -> Sequences:
        """Encode typed text as one example, whose inputs hold all of that text."""
        raise NotImplementedError

    def spell(self, tokens: Any) -> list[str]:
        """Write each token as text."""
        raise NotImplementedError


def join_tokens(task: DataSource, tokens: Any) -> str:
    """Write tokens as one text. A task whose symbols are words gets spaces between them."""
    return task._separator.join(task.spell(tokens))
