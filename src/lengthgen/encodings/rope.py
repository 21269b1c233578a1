"""Rotary position embedding (Su et al., arXiv 2104.09864)."""

from typing import Any, Self

from pydantic import field_validator
from torch import Tensor
from torch.nn.functional import pad

from lengthgen.attention import Shape, Tile
from lengthgen.config.spec import Fraction, StudySizes
from lengthgen.encodings.rope_scaling import SCALINGS
from lengthgen.encodings.rotation import Rotation
from lengthgen.encodings.sinusoidal import frequencies
from lengthgen.errors import under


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
