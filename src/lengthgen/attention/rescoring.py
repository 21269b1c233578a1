"""Calls `rescore` hooks, and refuses those through which a hidden key would change a visible score."""

from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from lengthgen.attention.encoding import Encoding
from lengthgen.attention.hooks import Hooks
from lengthgen.attention.precision import like
from lengthgen.attention.tile import Tile
from lengthgen.config.registry import built_in_kind
from lengthgen.devices import rewinding
from lengthgen.errors import HiddenKeyError

_READS_OTHERS: WeakKeyDictionary[Encoding, bool] = WeakKeyDictionary()
"""Whether an encoding's result for one pair depends on the scores of other pairs, once a tile has shown it."""
_LEAST_KEYS = 8


def rescore(part: Encoding, scores: Tensor, tile: Tile, visible: Tensor | None, hooks: Hooks) -> Tensor:
    """Apply an encoding's `rescore` hook to a tile's scores, if it has one.

    `visible` marks the pairs that enter the softmax. It is None where the pattern scores a row in several regions.
    """
    if part not in hooks.rescores:
        return scores
    may_shift = part is hooks.rescores[-1] and not hooks.needs_rows  # a softmax ignores what is added to a whole row
    checked = built_in_kind(part) is None
    if (
        checked
        and _reads_others(part, scores, tile)
        and (visible is None or _leaks(part, scores, tile, visible, may_shift))
    ):
        raise HiddenKeyError(
            f"{type(part).__name__}.rescore reads a whole row of scores, which here includes keys that the query "
            "cannot see. The hook runs before the mask, so it must change each score by itself. Use rescore_rows."
        )
    return like(part.rescore(scores, tile), scores)


def _reads_others(part: Encoding, scores: Tensor, tile: Tile) -> bool:
    if part in _READS_OTHERS:
        return _READS_OTHERS[part]
    found = _leaks(part, scores, tile, torch.arange(scores.shape[3], device=scores.device) % 2 == 0)
    if found or scores.shape[3] >= _LEAST_KEYS:
        _READS_OTHERS[part] = found
    return found


@torch.no_grad()
def _leaks(part: Encoding, scores: Tensor, tile: Tile, kept: Tensor, may_shift: bool = False) -> bool:
    """Whether the hook's result on the `kept` pairs changes when all other scores are raised above them."""
    results = []
    for given in (scores.clone(), scores.where(kept, scores + 2 * scores.abs().max() + 1)):
        with rewinding(scores.device):  # for a hook with dropout
            results.append(like(part.rescore(given, tile), scores))
    if may_shift:
        results = [result - result.where(kept, -torch.inf).amax(-1, keepdim=True) for result in results]
    return not (torch.isclose(results[0], results[1], atol=1e-5, equal_nan=True) | ~kept).all()
