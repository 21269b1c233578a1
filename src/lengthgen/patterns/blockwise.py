"""Blockwise causal attention (Sun et al., arXiv 2212.10554)."""

from typing import Self

from torch import Tensor

from lengthgen.attention import Pattern
from lengthgen.config.spec import Count, Spec, StudySizes
from lengthgen.errors import InputError


class BlockwisePattern(Pattern):
    """The query's own block and the one before it. The paper uses it at evaluation only."""

    class Config(Spec):
        block: Count | None = None
        """Tokens per block. In a study, by default half the training length, rounded up."""

        def fill(self, sizes: StudySizes) -> Self:
            return self.defaults(block=(sizes.train_tokens + 1) // 2)

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        if config.block is None:
            raise InputError("this key is required", "block")

    def earliest(self, index: Tensor) -> Tensor:
        return (index // self.config.block - 1) * self.config.block
