"""The steps that need a query's whole row of scores. Every backend that writes scores out ends with them."""

import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import pad

from lengthgen.attention.encoding import Encoding
from lengthgen.attention.hooks import Hooks
from lengthgen.attention.precision import like, widen
from lengthgen.attention.reading import may_read
from lengthgen.attention.tile import Tile
from lengthgen.config.registry import built_in_kind
from lengthgen.errors import InputError

_FIRST_LOOK = 192
"""How many keys before a tile's first query are tried first."""


def attend_rows(scores: Tensor, q: Tensor, v: Tensor, visible: Tensor, tile: Tile, hooks: Hooks) -> Tensor:
    """Apply the `rescore_rows` hooks, the mask and the weighting, and average the values. `q` is not transformed."""
    for part in hooks.row_rescores:
        # Ours never read a hidden score. A user's hook is not shown any.
        given = scores if built_in_kind(part) else scores.where(visible, 0)
        scores = _of_shape(part.rescore_rows(given, widen(q), visible, tile), scores, part, "rescore_rows")
    masked, weighting = scores.masked_fill(~visible, -math.inf), hooks.weighting
    if weighting is None:
        weights = masked.softmax(-1)
    elif built_in_kind(weighting):  # it may leave out the first keys, where all their weights are 0
        weights = weighting.weigh(masked, visible, tile)
    else:
        weights = _of_shape(weighting.weigh(masked, visible, tile), scores, weighting, "weigh").where(visible, 0)
    skipped = scores.shape[3] - weights.shape[3]
    if hooks.observer is not None:
        hooks.observer(scores, pad(weights, (skipped, 0)), visible, tile)
    return (weights @ widen(v[:, :, skipped:] if skipped else v)).to(v.dtype)


def _of_shape(found: Tensor, scores: Tensor, part: Encoding, hook: str) -> Tensor:
    if not isinstance(found, Tensor) or found.shape != scores.shape:
        what = tuple(found.shape) if isinstance(found, Tensor) else type(found).__name__
        raise InputError(f"{type(part).__name__}.{hook} must keep the scores' shape, {tuple(scores.shape)}, not {what}")
    return like(found, scores)


def sums_to_the_query(steps: Callable[[slice], Tensor], scores: Tensor, enough: float) -> Tensor:
    """Add up steps of 0 or more from each key to the row's end. `steps` computes them for some columns of the scores.

    The result covers only the last keys if every row has reached `enough` within those.
    """
    queries, keys = scores.shape[2:]
    width = queries + _FIRST_LOOK
    while 2 * width <= keys and may_read(scores) and not torch._C._are_functorch_transforms_active():
        if (least := float((found := steps(slice(-width, None))).detach().sum(-1).min())) >= enough:
            return found.flip(-1).cumsum(-1).flip(-1)
        width = queries + math.ceil((width - queries) * max(1.25 * enough / least, 2)) if least > 1e-3 else keys
    return steps(slice(None)).flip(-1).cumsum(-1).flip(-1)
