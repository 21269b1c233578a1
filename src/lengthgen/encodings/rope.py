"""Rotary position embedding (Su et al., arXiv 2104.09864), and the rotation that it shares with xPos."""

from typing import Annotated, Any, Literal, Self

import torch
from pydantic import Field, field_validator
from torch import Tensor
from torch.nn.functional import pad

from lengthgen.attention import Encoding, Shape, Tile
from lengthgen.attention.precision import to_float64, widen, widen_like
from lengthgen.config.spec import Fraction, Spec, StudySizes
from lengthgen.encodings.rope_scaling import SCALINGS
from lengthgen.encodings.sinusoidal import frequencies
from lengthgen.errors import InputError, under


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
        return to_float64(tile.queries.id - origin)[..., None], to_float64(tile.keys.id - origin)[..., None]

    def turn(self, x: Tensor, angles: Tensor, gain: Tensor | float) -> Tensor:
        """Turn (batch, heads, n, dim) by (b, n, pairs), and multiply the turned channels by `gain`."""
        cos = widen_like(angles.cos() * gain, x)[:, None]
        sin = widen_like(angles.sin() * gain, x)[:, None]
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


class RoPE(Rotation):
    """Turns pairs of query and key channels by angles proportional to the ID."""

    class Config(Rotation.Config):
        scaling: dict[str, Any] | None = None
        """A RoPE scaling: its kind, or a table with `kind`."""
        keep: Fraction = 1.0
        """The share of the pairs, from the fastest, that turn (p-RoPE). Unlike `fraction`, it changes no frequency."""

        @field_validator("scaling", mode="before")
        @classmethod
        def _check_scaling(cls, value: Any) -> Any:
            return None if value is None else SCALINGS.choose(value).dump()

        def fill(self, sizes: StudySizes) -> Self:
            if self.scaling is None:
                return self
            return self.model_copy(update={"scaling": SCALINGS.choose(self.scaling).fill(sizes).dump()})

    two_sided = True

    def __init__(self, config: Config, shape: Shape) -> None:
        super().__init__(config, shape)
        with under("scaling"):
            self.scaling = config.scaling and SCALINGS.choose(config.scaling).build(self.channels, config.base)
        self._reads_row = config.scaling is not None and config.scaling["length"] is None

    def transform(self, q: Tensor, k: Tensor, tile: Tile) -> tuple[Tensor, Tensor]:
        at_q, at_k = self.steps(tile)
        rates = frequencies(self.channels, self.config.base, at_q.device)
        gain: Tensor | float = 1.0
        if self.scaling:
            rates, gain = self.scaling.apply(rates, tile.length)
        if self.config.keep < 1:
            pairs = self.channels // 2
            turning = int(self.config.keep * pairs + 1e-9)  # in floats, 0.29 × 100 is just under 29
            rates = pad(rates[..., :turning], (0, pairs - turning))
        return self.turn(q, at_q * rates, gain), self.turn(k, at_k * rates, gain)
