"""Turns pairs of channels, for RoPE and xPos."""

from typing import Annotated, Literal

import torch
from pydantic import Field
from torch import Tensor

from lengthgen.attention import Encoding, Shape, Tile
from lengthgen.attention.precision import exact, like, widen
from lengthgen.config.spec import Spec
from lengthgen.errors import InputError


class Rotation(Encoding):
    """Multiplies each pair of channels, read as a complex number, by a factor that depends on its ID."""

    class Config(Spec):
        base: Annotated[float, Field(gt=1)] = 10000.0
        """Pair k turns by base^(-2k/channels) for each step in ID."""
        pairing: Literal["adjacent", "halves"] = "adjacent"
        """Channel 2k pairs with 2k + 1, or channel k with k + channels/2 as in Llama."""
        fraction: Annotated[float, Field(gt=0, le=1)] = 1.0
        """The share of a head's channels that turn, counted from the first (partial rotary)."""

    role = "rotation"

    def __init__(self, config: Config, shape: Shape) -> None:
        super().__init__(config, shape)
        self.channels = int(shape.head_dim * config.fraction + 1e-9)  # in floats, 100 × 0.58 is just under 58
        if self.channels < 2 or self.channels % 2:
            raise InputError(
                f"a rotation turns pairs of channels, but a head size of {shape.head_dim} "
                f"with fraction {config.fraction} gives {self.channels}"
            )

    def steps(self, tile: Tile) -> tuple[Tensor, Tensor]:
        """The IDs of the queries and the keys as (b, n, 1) in float64, measured from the tile's first query."""
        origin = tile.queries.id[:, :1]
        return exact(tile.queries.id - origin)[..., None], exact(tile.keys.id - origin)[..., None]

    def turn(self, x: Tensor, angles: Tensor, gain: Tensor | float) -> Tensor:
        """Turn (batch, heads, n, dim) by (b, n, pairs), and multiply the turned channels by `gain`."""
        cos = like(angles.cos() * gain, x)[:, None]
        sin = like(angles.sin() * gain, x)[:, None]
        pairs = widen(x[..., : self.channels])
        if self.config.pairing == "halves":
            a, b = pairs.chunk(2, -1)
            turned = torch.cat([(a * cos).addcmul_(b, sin, value=-1), (a * sin).addcmul_(b, cos)], -1)
        elif torch.compiler.is_compiling():  # the compiler fuses real products, and no complex ones
            a, b = pairs[..., 0::2], pairs[..., 1::2]
            turned = torch.stack([a * cos - b * sin, a * sin + b * cos], -1).flatten(-2)
        else:
            # A complex product makes one pass over memory, where real ones make several.
            points = torch.view_as_complex(pairs.unflatten(-1, (-1, 2)).clone(memory_format=torch.contiguous_format))
            turned = torch.view_as_real(points * torch.complex(cos, sin)).flatten(-2)
        turned = turned.to(x.dtype)
        if self.channels == x.shape[-1]:
            return turned
        return torch.cat([turned, x[..., self.channels :]], -1)
