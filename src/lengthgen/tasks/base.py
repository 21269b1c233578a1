"""What the trainer and a study need from any task, and the arrays and tensors that hold its examples."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor

from lengthgen.config.spec import Spec
from lengthgen.data.cache import Record
from lengthgen.errors import InputError
from lengthgen.ids import IdScheme, InputBounds, TokenLayout


@dataclass
class Batch:
    """Inputs (batch, n), padded on the right, and the token that follows each."""

    tokens: Tensor
    ids: Tensor
    """(batch or 1, n, levels)."""
    real: Tensor | None
    following: Tensor
    scored: Tensor
    """Where the prediction of the following token counts."""
    documents: Tensor | None = None
    """A number for each example, where rows hold several."""

    def __len__(self) -> int:
        return len(self.tokens)

    def map(self, change: Callable[[Tensor], Tensor]) -> "Batch":
        """Change every tensor."""
        return replace(self, **{name: change(x) for name, x in vars(self).items() if x is not None})

    def to(self, device: torch.device) -> "Batch":
        return self.map(lambda x: x.to(device))

    def start(self, count: int) -> "Batch":
        """The first `count` tokens of each example."""
        return self.map(lambda x: x[:, :count])

    def rows(self, rows: slice | Tensor) -> "Batch":
        """Pick some examples, without the padding that only others needed."""
        real = None
        width = self.tokens.shape[1]
        if self.real is not None:
            real = self.real[rows]
            width = int(real.any(0).sum())
            real = None if real[:, :width].all() else real[:, :width]
        ids = self.ids if len(self.ids) == 1 else self.ids[rows]
        tokens, following, scored = (x[rows, :width] for x in (self.tokens, self.following, self.scored))
        documents = None if self.documents is None else self.documents[rows, :width]
        return Batch(tokens, ids[:, :width], real, following, scored, documents)

    def packed(self, rows: int) -> "Batch":
        """Lay the examples one after another in this many rows, which they must fill exactly."""
        real = torch.ones_like(self.scored) if self.real is None else self.real
        numbered = replace(self, real=None, documents=torch.arange(len(self))[:, None].expand_as(real))
        return numbered.map(lambda x: x.expand(len(self), *x.shape[1:])[real].unflatten(0, (rows, -1)))


@dataclass
class Sequences:
    """Whole examples (batch, n), padded on the right with token 0."""

    tokens: np.ndarray
    real: np.ndarray
    target: np.ndarray
    """True on the tokens that a model must predict."""
    places: np.ndarray | None = None
    """(batch, n, levels): coupled IDs at their lowest start."""
    digits: np.ndarray | None = None
    """True on the tokens that are digits, for Abacus IDs."""

    def __len__(self) -> int:
        return len(self.tokens)

    def __getitem__(self, rows: slice | np.ndarray) -> "Sequences":
        width = self.real[rows].sum(1).max()
        return replace(self, **{name: x[rows, :width] for name, x in vars(self).items() if x is not None})

    @classmethod
    def stack(cls, groups: list["Sequences"]) -> Self:
        """Join the rows of all groups, in order."""
        count = sum(map(len, groups))
        width = max(group.tokens.shape[1] for group in groups)
        shared = {name: x for name, x in vars(groups[0]).items() if x is not None}
        stacked = {name: np.zeros((count, width, *x.shape[2:]), x.dtype) for name, x in shared.items()}
        row = 0
        for group in groups:
            for name, whole in stacked.items():
                part = getattr(group, name)
                if part is not None:
                    whole[row : row + len(group), : part.shape[1]] = part
            row += len(group)
        return cls(**stacked)

    def response(self, row: int = 0) -> np.ndarray:
        """The tokens that a model must write for one example, and EOS whether that is scored or not."""
        last = np.arange(self.tokens.shape[1]) == self.real[row].sum() - 1
        return self.tokens[row, self.target[row] | last]

    def layout(self) -> TokenLayout:
        """The layout of the inputs, which are every token but each example's last."""
        real = self.real[:, 1:]
        return TokenLayout(
            real,
            None if self.places is None else self.places[:, :-1] * real[..., None],
            None if self.digits is None else self.digits[:, :-1] & real,
            self.tokens[:, :-1] * real,
            self.target[:, :-1] & real,
        )

    def batch(self, scheme: IdScheme, rng: Generator, training: bool) -> Batch:
        layout = self.layout()
        tokens = torch.from_numpy(self.tokens.astype(np.int64, copy=False))
        return Batch(
            tokens[:, :-1],
            torch.from_numpy(np.ascontiguousarray(scheme.number(layout, rng, training))),
            None if layout.real.all() else torch.from_numpy(layout.real),
            tokens[:, 1:],
            torch.from_numpy(self.target[:, 1:]),
        )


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

    def pose(self, text: str, /) -> Sequences:
        """Encode typed text as one example, whose inputs hold all of that text."""
        raise NotImplementedError

    def spell(self, tokens: Any) -> list[str]:
        """Write each token as text."""
        raise NotImplementedError


def join_tokens(task: DataSource, tokens: Any) -> str:
    """Write tokens as one text. A task whose symbols are words gets spaces between them."""
    return task._separator.join(task.spell(tokens))
