"""Examples as arrays, and as the tensors that a model is given."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor

from lengthgen.ids import IdScheme, TokenLayout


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
        return Sequences(*(None if x is None else x[rows, :width] for x in self._arrays()))  # type: ignore[arg-type]

    @classmethod
    def stack(cls, groups: list["Sequences"]) -> Self:
        """Join the rows of all groups, in order."""
        count = sum(map(len, groups))
        width = max(group.tokens.shape[1] for group in groups)
        stacked = [x if x is None else np.zeros((count, width, *x.shape[2:]), x.dtype) for x in groups[0]._arrays()]
        row = 0
        for group in groups:
            for whole, part in zip(stacked, group._arrays(), strict=True):
                if whole is not None and part is not None:
                    whole[row : row + len(group), : part.shape[1]] = part
            row += len(group)
        return cls(*stacked)  # type: ignore[arg-type]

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

    def _arrays(self) -> list[np.ndarray | None]:
        return [self.tokens, self.real, self.target, self.places, self.digits]
