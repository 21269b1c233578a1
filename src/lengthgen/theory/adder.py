"""The weights of the hand-built adder of Cho et al. (arXiv 2405.20671, Theorem 5.1)."""

from typing import Any

import torch
from torch import Tensor

from lengthgen.model import Decoder

# The channels of the residual stream, under the paper's names. Ten start at SUM_0, and the IDs' bits at POSITIONS.
NUM, IS_BOS, ONES, PRE_SUM, PRE_CARRY, PRE_EOS, SUM_0 = range(7)
IS_EOS = SUM_0 + 10
POSITIONS = IS_EOS + 1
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
    weights = decoder.state_dict()
    for weight in weights.values():
        weight.zero_()
    digits = [codes[str(digit)] for digit in range(10)]
    tokens = weights["tokens.weight"]
    tokens[digits, NUM] = torch.arange(10.0)
    tokens[0, IS_BOS] = 1
    tokens[:, ONES] = 1
    _set_attention(weights, id_bits(decoder.config.width))
    _set_feed_forward(weights["blocks.0.up.weight"], weights["blocks.0.down.weight"])
    weights["head.weight"][digits, range(SUM_0, SUM_0 + 10)] = 1
    weights["head.weight"][0, IS_EOS] = 100


def _set_attention(weights: dict[str, Tensor], bits: int) -> None:
    # Each ID holds its own corner of a hypercube, and the next ID's.
    own = slice(POSITIONS, POSITIONS + bits)
    following = slice(POSITIONS + bits, POSITIONS + 2 * bits)
    corners = 1.0 - 2 * (torch.arange(2**bits)[:, None] >> torch.arange(bits) & 1)
    table = weights["positions.by_learned.0.table"][0]
    table[1:, own] = corners
    table[1:, following] = corners.roll(-1, 0)

    # Head 1 ties on BOS and the next column's digits; head 2 on BOS, the last column's digits and itself.
    query, key, value = (weights[f"blocks.0.{name}.weight"].view(2, bits + 1, -1) for name in ("query", "key", "value"))
    query[:, :bits, own] = _SHARPNESS * torch.eye(bits)
    query[:, bits, ONES] = _SHARPNESS * bits
    key[0, :bits, following] = key[1, :bits, own] = torch.eye(bits)
    key[:, bits, IS_BOS] = 1
    value[:, 0, NUM] = torch.tensor([3, 4])  # the number of keys that tie, which turns their mean into a sum
    value[1, 1, IS_BOS] = 2
    output = weights["blocks.0.output.weight"].view(-1, 2, bits + 1)
    output[PRE_SUM, 0, 0] = output[PRE_CARRY, 1, 0] = output[PRE_EOS, 1, 1] = 1


def _set_feed_forward(up: Tensor, down: Tensor) -> None:
    # PRE_SUM + (PRE_CARRY - 2 NUM)/10 is within 0.1 of the column's total with its carry. Four units detect each total.
    up[:80, [PRE_SUM, PRE_CARRY, NUM]] = up.new_tensor([1, 0.1, -0.2])
    for total in range(20):
        for unit, (offset, weight) in enumerate(_RAMP, 4 * total):
            up[unit, ONES] = offset - total
            down[SUM_0 + total % 10, unit] = weight
    # The last two units step from 0 to 1 as PRE_EOS goes from 0.8 to 0.9.
    up[80:, PRE_EOS] = 1
    up[80:, ONES] = torch.tensor([-0.8, -0.9])
    down[IS_EOS, 80:] = torch.tensor([10.0, -10.0])
