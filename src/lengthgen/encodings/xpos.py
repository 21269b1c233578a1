"""xPos: RoPE whose pairs also fade with distance (Sun et al., arXiv 2212.10554)."""

import math
from typing import Self

import torch
from torch import Tensor

from lengthgen.attention import Shape, Tile
from lengthgen.attention.precision import assert_on_device, wide_dtype
from lengthgen.config.spec import Positive, StudySizes
from lengthgen.encodings.rope import Rotation
from lengthgen.encodings.sinusoidal import frequencies
from lengthgen.errors import InputError


class XPos(Rotation):
    """RoPE in which pair k's share of the score fades by ((2k/d + gamma)/(1 + gamma))^(distance/scale_base)."""

    class Config(Rotation.Config):
        scale_base: Positive | None = None
        """The distance over which a pair fades once. By default half the training length; outside a study, 512."""
        gamma: Positive = 0.4
        """With a larger gamma, the pairs fade less."""

        def fill(self, sizes: StudySizes) -> Self:
            return self.defaults(scale_base=(sizes.train_id + 1) / 2)  # the paper's 512 is half its training length

    needs_rising_ids = True

    def __init__(self, config: Config, shape: Shape) -> None:
        super().__init__(config.defaults(scale_base=512.0), shape)

    def id_span(self, dtype: torch.dtype) -> int:
        # The fade is split into a shrinking query and a growing key, so it has to restart before the key
        # overflows. Within e^2 or e^30 of 1, both keep all their digits.
        growth = 2.0 if dtype == torch.float16 else 30.0
        return int(min(growth * self.config.scale_base / math.log1p(1 / self.config.gamma), 2**40))

    def transform(self, q: Tensor, k: Tensor, tile: Tile) -> tuple[Tensor, Tensor]:
        at_q, at_k = self.steps(tile)
        rates = frequencies(self.channels, self.config.base, at_q.device)
        share = torch.arange(0, self.channels, 2, dtype=rates.dtype, device=rates.device) / self.channels
        fade = ((share + self.config.gamma) / (1 + self.config.gamma)).log() / self.config.scale_base
        if not assert_on_device(at_k.max() <= 2 * self.id_span(q.dtype), "xPos needs IDs that rise"):
            raise InputError(
                f"xPos needs IDs that rise, but a key's ID lies {int(at_k.max())} above a query's, "
                "where the fade turns into growth that overflows"
            )
        on_keys = (-fade * at_k).exp()
        # Far keys would pass through the subnormal numbers, on which some processors crawl.
        on_keys = on_keys.where(on_keys > torch.finfo(wide_dtype(q.dtype)).tiny * 1e8, 0)
        return self.turn(q, at_q * rates, (fade * at_q).exp()), self.turn(k, at_k * rates, on_keys)
