"""Flat lists of tokens, which keep token-wise layers from working on padding or on tokens that nobody reads."""

from typing import NamedTuple

import torch
from torch import Tensor


class Packing:
    """Moves the masked tokens of a (batch, n) grid to one flat list in row order, and back. No mask means all."""

    def __init__(self, batch: int, columns: int, mask: Tensor | None = None, index: Tensor | None = None) -> None:
        self.batch = batch
        self.columns = columns
        self.mask = mask
        self.index = index
        """(batch, n): each token's place in its document, if a row holds several documents."""
        self.slots = None if mask is None else mask.flatten().nonzero()[:, 0]

    def pack(self, grid: Tensor) -> Tensor:
        flat = grid.flatten(0, 1)
        return flat if self.slots is None else flat.index_select(0, self.slots)

    def unpack(self, flat: Tensor) -> Tensor:
        if self.slots is not None:
            flat = flat.new_zeros((self.batch * self.columns, *flat.shape[1:])).index_copy_(0, self.slots, flat)
        return flat.unflatten(0, (self.batch, self.columns))

    def left_aligned(self) -> "Packing":
        """The packing of the same list, with each row's tokens side by side at its start."""
        if self.mask is None:
            return self
        columns = torch.arange(self.columns, device=self.mask.device)
        return Packing(self.batch, self.columns, columns < self.mask.sum(1, keepdim=True))

    def narrow(self, wanted: Tensor) -> tuple["Packing", Tensor]:
        """The packing of the wanted tokens, from the first column that has any, and their places in this list."""
        used = wanted.any(0).nonzero()
        first = int(used[0]) if len(used) else self.columns
        tail = wanted[:, first:]
        narrowed = Packing(self.batch, self.columns - first, None if tail.all() else tail)
        return narrowed, self.pack(wanted).nonzero()[:, 0]


class Share(NamedTuple):
    """The `places` that some tokens have in the flat list of a whole batch's `total` tokens. None means all."""

    total: int
    places: Tensor | None = None


def share_of_rows(mask: Tensor, rows: slice | Tensor, with_padding: bool = False) -> Share:
    """Find the masked tokens of some rows in the list of all masked tokens.

    With `with_padding` the other tokens of those rows get a place too, which is that of a neighbour.
    """
    places = (mask.flatten().cumsum(0) - 1).clamp(min=0).view_as(mask)[rows]
    if not with_padding:
        places = places[mask[rows]]
    return Share(max(int(mask.sum()), 1), places.flatten())
