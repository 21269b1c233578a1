"""The steps on scores that are written out: the `rescore` and `rescore_rows` hooks, the mask and the weighting."""

import math
from collections.abc import Callable
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.nn.functional import pad

from lengthgen.attention.encoding import Encoding
from lengthgen.attention.hooks import Hooks
from lengthgen.attention.precision import may_read, widen, widen_like
from lengthgen.attention.tile import Tile
from lengthgen.config.registry import built_in_kind
from lengthgen.devices import rewinding
from lengthgen.errors import HiddenKeyError, InputError

_FIRST_LOOK = 192
"""How many keys before a tile's first query `sum_to_row_end` tries first."""
_READS_OTHERS: WeakKeyDictionary[Encoding, bool] = WeakKeyDictionary()
"""Whether an encoding's result for one pair depends on the scores of other pairs, once a tile has shown it."""
_LEAST_KEYS = 8
"""A narrower tile is too small to clear a hook of reading other pairs."""


def rescore(part: Encoding, scores: Tensor, tile: Tile, visible: Tensor | None, hooks: Hooks) -> Tensor:
    """Apply an encoding's `rescore` hook, if it has one. Refuse a hook that lets a hidden key change a visible score.

    `visible` marks the pairs that enter the softmax. It is None where the pattern scores a row in several regions.
    """
    if part not in hooks.rescores:
        return scores
    if built_in_kind(part) is None and _reads_others(part, scores, tile):
        may_shift = part is hooks.rescores[-1] and not hooks.needs_rows  # a softmax ignores a shift of a whole row
        if visible is None or _leaks(part, scores, tile, visible, may_shift):
            raise HiddenKeyError(
                f"{type(part).__name__}.rescore reads a whole row of scores, which here includes keys that the query "
                "cannot see. The hook runs before the mask, so it must change each score by itself. Use rescore_rows."
            )
    return widen_like(part.rescore(scores, tile), scores)


def _reads_others(part: Encoding, scores: Tensor, tile: Tile) -> bool:
    if part in _READS_OTHERS:
        return _READS_OTHERS[part]
    even_keys = torch.arange(scores.shape[3], device=scores.device) % 2 == 0
    found = _leaks(part, scores, tile, even_keys)
    if found or scores.shape[3] >= _LEAST_KEYS:
        _READS_OTHERS[part] = found
    return found


@torch.no_grad()
def _leaks(part: Encoding, scores: Tensor, tile: Tile, kept: Tensor, may_shift: bool = False) -> bool:
    """Whether the hook's result on the `kept` pairs changes when all other scores are raised above them."""
    results = []
    for given in (scores.clone(), scores.where(kept, scores + 2 * scores.abs().max() + 1)):
        with rewinding(scores.device):  # for a hook with dropout
            results.append(widen_like(part.rescore(given, tile), scores))
    if may_shift:
        results = [result - result.where(kept, -torch.inf).amax(-1, keepdim=True) for result in results]
    return not (torch.isclose(results[0], results[1], atol=1e-5, equal_nan=True) | ~kept).all()


def attend_rows(scores: Tensor, q: Tensor, v: Tensor, visible: Tensor, tile: Tile, hooks: Hooks) -> Tensor:
    """Apply the `rescore_rows` hooks, the mask and the weighting, and average the values. `q` is not transformed."""
    for part in hooks.row_rescores:
        # A user's hook is not shown hidden scores. The built-in hooks never read one, and are spared the copy.
        given = scores if built_in_kind(part) else scores.where(visible, 0)
        scores = _check_shape(part.rescore_rows(given, widen(q), visible, tile), scores, part, "rescore_rows")
    masked = scores.masked_fill(~visible, -math.inf)
    weighting = hooks.weighting
    if weighting is None:
        weights = masked.softmax(-1)
    elif built_in_kind(weighting):  # it may leave out the first keys, where all their weights are 0
        weights = weighting.weigh(masked, visible, tile)
    else:
        weights = _check_shape(weighting.weigh(masked, visible, tile), scores, weighting, "weigh").where(visible, 0)
    skipped = scores.shape[3] - weights.shape[3]
    if hooks.observer is not None:
        hooks.observer(scores, pad(weights, (skipped, 0)), visible, tile)
    if skipped:
        v = v[:, :, skipped:]
    return (weights @ widen(v)).to(v.dtype)


def _check_shape(found: Tensor, scores: Tensor, part: Encoding, hook: str) -> Tensor:
    if not isinstance(found, Tensor) or found.shape != scores.shape:
        what = tuple(found.shape) if isinstance(found, Tensor) else type(found).__name__
        raise InputError(f"{type(part).__name__}.{hook} must keep the scores' shape, {tuple(scores.shape)}, not {what}")
    return widen_like(found, scores)


def sum_to_row_end(steps: Callable[[slice], Tensor], scores: Tensor, enough: float) -> Tensor:
    """Add up steps of 0 or more from each key to the row's end. `steps` computes them for some columns of the scores.

    The result covers only the last keys if every row has reached `enough` within those.
    """
    queries, keys = scores.shape[2:]
    width = queries + _FIRST_LOOK
    while 2 * width <= keys and may_read(scores) and not torch._C._are_functorch_transforms_active():
        nearest = steps(slice(-width, None))
        least = float(nearest.detach().sum(-1).min())
        if least >= enough:
            return nearest.flip(-1).cumsum(-1).flip(-1)
        if not least > 1e-3:  # at this rate, or with a NaN, all keys are needed
            break
        # Look as far back as the rate so far suggests, with a margin, and at least twice as far.
        width = queries + math.ceil((width - queries) * max(1.25 * enough / least, 2))
    return steps(slice(None)).flip(-1).cumsum(-1).flip(-1)
