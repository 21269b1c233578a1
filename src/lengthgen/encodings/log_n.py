"""Log-n scaling, which keeps attention as sharp over many keys as it was in training."""

import math
from typing import Annotated, Self

from pydantic import Field
from torch import Tensor

from lengthgen.attention import Encoding, Shape, Tile
from lengthgen.attention.precision import to_float64, widen_like
from lengthgen.config.spec import Count, Spec, StudySizes


class LogN(Encoding):
    """Multiplies the nth query by max(1, ln n / ln train_length). It counts tokens, and ignores IDs."""

    class Config(Spec):
        train_length: Annotated[Count, Field(ge=2)] | None = None
        """Tokens the model was trained on. A study fills it in; outside a study, 512."""

        def fill(self, sizes: StudySizes) -> Self:
            return self.defaults(train_length=max(sizes.train_tokens, 2))

    multi_level = True

    def __init__(self, config: Config, shape: Shape) -> None:
        super().__init__(config.defaults(train_length=512), shape)

    def transform(self, q: Tensor, k: Tensor, tile: Tile) -> tuple[Tensor, Tensor]:
        factor = (to_float64(tile.queries.index).log1p() / math.log(self.config.train_length)).clamp(min=1)
        return (q * widen_like(factor, q)[:, None, :, None]).to(q.dtype), k
