"""Gives each token of a batch its index, its IDs and its document."""

import torch
from torch import Tensor

from lengthgen.attention.pattern import Pattern
from lengthgen.attention.plan import AttentionPlan
from lengthgen.attention.tile import Tokens
from lengthgen.errors import InputError


def plan_attention(
    pattern: Pattern,
    size: tuple[int, int],
    device: torch.device,
    *,
    ids: Tensor | None = None,
    padding: Tensor | None = None,
    documents: Tensor | None = None,
    last: Tokens | None = None,
    static: bool = False,
) -> AttentionPlan:
    """Give each token of a batch its index and its IDs, and return the plan that holds them.

    If all the given tensors are on the CPU, the plan is made there and the device is never waited for.

    Args:
        size: The rows of the batch, and the tokens in each. `ids`, `padding` and `documents` are as for `attend`.
        last: The newest token of a cache, which these tokens follow.
        static: Keep the padding and the documents even where this batch has none, so that all batches look alike.
    """
    real = check_per_token("padding", padding, size)
    ids = check_per_token("ids", ids, size)
    documents = check_per_token("documents", documents, size)
    given = (real, ids, documents, None if last is None else last.index)
    place = torch.device("cpu") if all(x is None or x.is_cpu for x in given) else device
    if real is not None:
        real = real.to(place).bool()
        if not static and real.all():
            real = None
    if not static and documents is not None and (documents == documents[:, :1]).all():
        documents = None

    slots = torch.arange(size[1], device=place).unsqueeze(0)
    if documents is not None:
        documents, index = _number_documents(documents.to(place).long(), real)
    else:
        index = slots if real is None else real.cumsum(1) - 1
    if last is not None:
        index = (index + last.index).add_(1)
    if ids is None:
        ids = with_levels(index if real is None else index.clamp(min=0))  # padding on the left has the index -1
    else:
        ids = _fill_padding(with_levels(ids.to(place).long()), real, slots, last)
    plan = AttentionPlan(pattern, Tokens(index, ids, real, document=documents), size[1]).sent_to(device)
    if static:
        plan.make_static()
    return plan


def with_levels(ids: Tensor) -> Tensor:
    """Give (b, n) IDs an axis of one level."""
    return ids if ids.ndim == 3 else ids.unsqueeze(-1)


def _fill_padding(ids: Tensor, real: Tensor | None, slots: Tensor, last: Tokens | None) -> Tensor:
    """Let padding borrow a real neighbour's ID, so that whatever it was given cannot overflow a hook."""
    if real is None:
        return ids
    first_real = real.int().argmax(1, keepdim=True)
    lenders = slots.where(real, first_real).cummax(1).values
    ids = ids.take_along_dim(lenders[..., None], 1)
    return ids if last is None else ids.where(real.any(1)[:, None, None], last.ids)


def _number_documents(documents: Tensor, real: Tensor | None) -> tuple[Tensor, Tensor]:
    """Name each token's document by the slot of its first token, and count the real tokens within each document."""
    documents, counted = torch.broadcast_tensors(documents, torch.ones_like(documents) if real is None else real.long())
    # A document's tokens need not be adjacent, so they are counted in sorted order and then put back.
    numbers, order = documents.sort(dim=1, stable=True)
    places = torch.arange(order.shape[1], device=order.device)
    starts = places.where(numbers != numbers.roll(1, 1), 0).cummax(1).values
    counted = counted.gather(1, order)
    total = counted.cumsum(1)
    index = total - (total - counted).gather(1, starts) - 1
    unsort = order.argsort(1)
    return order.gather(1, starts).gather(1, unsort), index.gather(1, unsort)


def check_per_token(name: str, values: Tensor | None, size: tuple[int, int]) -> Tensor | None:
    """Check that an argument, if given, has an integer or a boolean for each token, and give it a batch axis."""
    if values is None:
        return None
    if not isinstance(values, Tensor) or values.is_floating_point():
        found = values.dtype if isinstance(values, Tensor) else type(values).__name__
        raise InputError(f"{name} must be a tensor of integers or booleans, not {found}")
    if values.ndim == 1:
        values = values[None]
    ranks = (2, 3) if name == "ids" else (2,)  # only IDs have levels
    if values.ndim not in ranks or values.shape[0] not in (1, size[0]) or values.shape[1] != size[1]:
        raise InputError(
            f"{name} must be (batch, key tokens) = {size}, not {tuple(values.shape)}. "
            "With a cache it covers the new tokens alone."
        )
    return values
