"""Attends to packed documents one by one, by making each a row of its own. No pair between two is ever computed."""

from collections.abc import Callable, Iterator
from typing import NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from lengthgen.attention.hooks import Hooks
from lengthgen.attention.plan import AttentionPlan, plan_attention
from lengthgen.attention.tile import Tokens
from lengthgen.devices import send

K = TypeVar("K")
Attend = Callable[[Tensor, Tensor, Tensor, Hooks, AttentionPlan], Tensor]
"""A backend's `attend`."""
_SLACK = 16
"""Documents share a batch if each is padded by no more than this many tokens, or than an eighth."""


class _Unpacking(NamedTuple):
    """Where the documents of a plan go, in batches of like length. Tokens are numbered through all rows."""

    plans: list[AttentionPlan]
    sizes: list[tuple[int, int]]
    """The documents in each batch, and the tokens of its longest."""
    sources: Tensor
    """The packed token in each place of all batches. A document's last token stands in for its padding."""
    places: Tensor
    """The place of each packed token."""

    def split(self, x: Tensor) -> list[Tensor]:
        """Turn packed (batch, tokens, ...) values into (documents, tokens, ...) values for each batch."""
        pieces = x.flatten(0, 1).index_select(0, self.sources).split([rows * tokens for rows, tokens in self.sizes])
        return [piece.unflatten(0, size) for piece, size in zip(pieces, self.sizes, strict=True)]


def attend_by_document(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    extras: dict[K, Tensor],
    plan: AttentionPlan,
    attend: Callable[[Tensor, Tensor, Tensor, dict[K, Tensor], AttentionPlan], Tensor],
) -> Tensor:
    """Call `attend` on batches with one document to a row, and put its outputs back where the queries were.

    `extras` are (batch, key tokens, ...) values, which are moved as the keys are.
    """
    batch = q.shape[0]
    unpacking = plan.shared(("documents", batch), lambda: _unpack(plan, batch))
    skipped = k.shape[2] - q.shape[2]
    if skipped:  # with a query for every key, q moves as k does
        q = pad(q, (0, 0, skipped, 0))
    inputs = [unpacking.split(x.transpose(1, 2)) for x in (q, k, v)]
    split_extras = {name: unpacking.split(x) for name, x in extras.items()}
    outputs = []
    for number, batch_plan in enumerate(unpacking.plans):
        q, k, v = (batches[number].transpose(1, 2) for batches in inputs)
        out = attend(q, k, v, {name: batches[number] for name, batches in split_extras.items()}, batch_plan)
        outputs.append(out.transpose(1, 2).flatten(0, 1))
    packed = torch.cat(outputs).index_select(0, unpacking.places).unflatten(0, (batch, -1))
    return packed.transpose(1, 2)[:, :, skipped:]


def run_by_document(attend: Attend, q: Tensor, k: Tensor, v: Tensor, hooks: Hooks, plan: AttentionPlan) -> Tensor:
    """Run a backend on batches with one document to a row. The notes move with their tokens."""
    return attend_by_document(
        q, k, v, hooks.notes, plan, lambda q, k, v, notes, rows: attend(q, k, v, hooks.with_notes(notes), rows)
    )


def _unpack(plan: AttentionPlan, batch: int) -> _Unpacking:
    device = plan.keys.index.device
    tokens, starts, lengths = _sort_by_document(plan.host, batch)
    packed_ids = plan.host.ids.expand(batch, -1, -1).flatten(0, 1)
    places = np.zeros(len(packed_ids), np.int64)
    plans, sizes, sources = [], [], []
    filled = 0
    for chosen in _of_like_length(lengths):
        columns = np.arange(lengths[chosen[0]])
        real = columns < lengths[chosen, None]
        source = tokens[starts[chosen, None] + np.minimum(columns, lengths[chosen, None] - 1)]
        places[source[real]] = filled + np.flatnonzero(real)
        filled += real.size
        padding = torch.from_numpy(real)
        ids = packed_ids[torch.from_numpy(source)]
        if ((ids == ids[:1]).all(-1) | ~padding).all():  # one row of IDs lets the documents share their biases
            ids = ids[:1]
        sizes.append((len(chosen), len(columns)))
        sources.append(torch.from_numpy(source.ravel()))
        plans.append(plan_attention(plan.pattern, sizes[-1], device, ids=ids, padding=padding))
    return _Unpacking(plans, sizes, send(torch.cat(sources), device), send(torch.from_numpy(places), device))


def _sort_by_document(keys: Tokens, batch: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """List the real tokens of all rows by document. Return that list, and each document's start and length in it."""
    assert keys.document is not None
    # A document is named by a slot, so this gives the documents of different rows different labels.
    labels = (keys.document.expand(batch, -1).numpy() + len(keys) * np.arange(batch)[:, None]).ravel()
    tokens = np.arange(len(labels)) if keys.real is None else np.flatnonzero(keys.real.expand(batch, -1).numpy())
    if not len(tokens):  # with nothing but padding, any token will do
        tokens = np.zeros(1, np.int64)
    tokens = tokens[labels[tokens].argsort(kind="stable")]
    _, starts, lengths = np.unique(labels[tokens], return_index=True, return_counts=True)
    return tokens, starts, lengths


def _of_like_length(lengths: np.ndarray) -> Iterator[np.ndarray]:
    """Yield the numbers of the documents in each batch, the longest first."""
    left = (-lengths).argsort(kind="stable")
    while len(left):
        longest = lengths[left[0]]
        count = np.count_nonzero(lengths[left] >= longest - max(longest // 8, _SLACK))
        yield left[:count]
        left = left[count:]
