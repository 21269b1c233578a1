"""The weights of the hand-built adder of Cho et al. (arXiv 2405.20671, Theorem 5.1)."""

from typing import Any

import torch

from lengthgen.model import Decoder

NUM, IS_BOS, ONES, PRE_SUM, PRE_CARRY, PRE_EOS, SUM_0, IS_EOS, POSITIONS = 0, 1, 2, 3, 4, 5, 6, 16, 17
WIDTHS = range(21, 51)
_SHARPNESS = 20.0
"""A key whose ID differs in one bit scores 2 × this lower."""
_RAMP = ((0.8, 2.0), (0.3, -2.0), (-0.2, -2.0), (-0.7, 2.0))
"""Offsets and weights of four ReLUs whose sum is 1 from -0.3 to 0.2, and 0 from half a unit further out."""


def id_bits(width: int) -> int:
    """The bits of an ID that a residual stream of this width has room for."""
    return (width - POSITIONS) // 2


def model_options(width: int) -> dict[str, Any]:
    """The `[model]` table of the decoder that the weights fit."""
    sizes = {"layers": 1, "heads": 2, "width": width, "head_dim": id_bits(width) + 1, "feed_forward": 82}
    return sizes | {"activation": "relu", "norm": "none", "scale_scores": False}


@torch.no_grad()
def set_adder_weights(decoder: Decoder, codes: dict[str, int]) -> None:
    """Overwrite every weight of the decoder. `codes` gives the token of each digit."""
    weights, bits = decoder.state_dict(), id_bits(decoder.config.width)
    for weight in weights.values():
        weight.zero_()
    digits = [codes[str(digit)] for digit in range(10)]
    tokens = weights["tokens.weight"]
    tokens[digits, NUM], tokens[0, IS_BOS], tokens[:, ONES] = torch.arange(10.0), 1, 1

    # Each ID holds its own corner of a hypercube, and the next ID's.
    own, following = slice(POSITIONS, POSITIONS + bits), slice(POSITIONS + bits, POSITIONS + 2 * bits)
    corners = 1.0 - 2 * (torch.arange(2**bits)[:, None] >> torch.arange(bits) & 1)
    table = weights["positions.by_learned.0.table"][0]
    table[1:, own], table[1:, following] = corners, corners.roll(-1, 0)

    # Head 1 ties on BOS and the next column's digits; head 2 on BOS, the last column's digits and itself.
    query, key, value = (weights[f"blocks.0.{name}.weight"].view(2, bits + 1, -1) for name in ("query", "key", "value"))
    query[:, :bits, own], query[:, bits, ONES] = _SHARPNESS * torch.eye(bits), _SHARPNESS * bits
    key[0, :bits, following], key[1, :bits, own], key[:, bits, IS_BOS] = torch.eye(bits), torch.eye(bits), 1
    value[0, 0, NUM], value[1, 0, NUM], value[1, 1, IS_BOS] = 3, 4, 2
    output = weights["blocks.0.output.weight"].view(-1, 2, bits + 1)
    output[PRE_SUM, 0, 0] = output[PRE_CARRY, 1, 0] = output[PRE_EOS, 1, 1] = 1

    # PRE_SUM + (PRE_CARRY - 2 NUM)/10 is within 0.1 of the column's total with its carry.
    up, down = weights["blocks.0.up.weight"], weights["blocks.0.down.weight"]
    up[:80, PRE_SUM], up[:80, PRE_CARRY], up[:80, NUM] = 1, 0.1, -0.2
    for total in range(20):
        for unit, (offset, weight) in enumerate(_RAMP, 4 * total):
            up[unit, ONES], down[SUM_0 + total % 10, unit] = offset - total, weight
    up[80:, PRE_EOS], up[80:, ONES], down[IS_EOS, 80:] = (
        1,
        torch.tensor([-0.8, -0.9]),
        torch.tensor([10.0, -10.0]),
    )

    head = weights["head.weight"]
    head[digits, range(SUM_0, SUM_0 + 10)], head[0, IS_EOS] = 1, 100
