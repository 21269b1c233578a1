"""The decoder: token table, positions, blocks and output head."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from lengthgen.attention import AttentionPlan, Cache, Observer, Pattern, Shape, attend_layer, plan_attention
from lengthgen.config.registry import built_in_kind
from lengthgen.encodings.learned import Learned
from lengthgen.model.block import TransformerBlock, make_linear, make_norm
from lengthgen.model.config import ModelConfig
from lengthgen.model.head import TiedHead
from lengthgen.model.layers import AttentionChoices, Positions
from lengthgen.model.noise import Share
from lengthgen.model.orthogonal import make_orthogonal
from lengthgen.model.packing import Packing


class Decoder(nn.Module):
    """A decoder-only Transformer with any encodings, pattern and weighting in each layer."""

    def __init__(self, config: ModelConfig, vocabulary: int, choices: AttentionChoices, levels: int = 1) -> None:
        super().__init__()
        self.config = config = config.settled()
        assert config.head_dim is not None
        shape = Shape(config.heads, config.head_dim, config.width, levels, layers=config.layers)
        self.patterns = choices.patterns(config.layers)
        self.tokens = nn.Embedding(vocabulary, config.width)
        nn.init.normal_(self.tokens.weight, std=config.embedding_std)
        self.blocks = nn.ModuleList(self._make_blocks(shape))
        self.final_norm = make_norm(config)
        self.head = (
            TiedHead(self.tokens, config.scale_head)
            if config.tie_head
            else make_linear(config, config.width, vocabulary)
        )
        self.positions = Positions(choices, shape)  # last, so that one seed gives all methods the same other weights
        self.chains = self.positions.chains
        self._takes_notes = [any(part.uses("note") for part in chain.parts()) for chain in self.chains]
        if config.orthogonal:
            tables = [part.table for part in self.positions.modules() if isinstance(part, Learned)]
            make_orthogonal([self.tokens.weight, *tables])
            for block in (block for block in self.blocks if isinstance(block, TransformerBlock)):
                for head in block.key.weight.detach().chunk(config.heads):
                    make_orthogonal([head])

    def _make_blocks(self, shape: Shape) -> list[nn.Module]:
        return [TransformerBlock(self.config) for _ in range(shape.layers)]

    def bounding_patterns(self) -> list[Pattern] | None:
        """The pattern of each block that a token goes through. None if something else may look further back."""
        parts = (part for chain in self.chains for part in chain.parts())
        unbounded = any(part.uses("note") and built_in_kind(part) != "forgetting" for part in parts)
        return None if unbounded else self.patterns * self.config.loops

    def plans(self, size: tuple[int, int], device: torch.device, **positions: Any) -> list[AttentionPlan]:
        """Make each layer's plan for one batch. Layers with one pattern share theirs."""
        distinct = {id(pattern): pattern for pattern in self.patterns}
        made = {key: plan_attention(pattern, size, device, **positions) for key, pattern in distinct.items()}
        return [made[id(pattern)] for pattern in self.patterns]

    def embed(self, tokens: Tensor, ids: Tensor) -> Tensor:
        x = self.tokens(tokens)
        for encoding in self.positions.on_input:
            x = encoding.embed(x, ids)
        return x

    def features(
        self,
        x: Tensor,
        ids: Tensor,
        real: Tensor | None = None,
        wanted: Tensor | None = None,
        caches: Sequence[Cache] | None = None,
        observers: Sequence[Observer] | None = None,
        *,
        shares: Sequence[Share | None] = (None, None),
        documents: Tensor | None = None,
    ) -> Tensor:
        """Run the blocks on embedded inputs, and return what the head reads: (tokens, width), in row order.

        It covers the `wanted` tokens, or else the `real` ones, or else all. The last block does no work for any other,
        unless its convolution reads them. For a part of a batch, `shares` places its real and its wanted tokens in the
        whole. `documents` numbers those that a row holds, one after another.
        """
        size, last = (x.shape[0], x.shape[1]), caches[0].last if caches else None
        plans = self.plans(size, x.device, ids=ids, padding=real, documents=documents, last=last)
        rows = Packing(*size, real, plans[0].keys.index if plans[0].is_packed else None)
        x = embedded = rows.pack(x)
        for turn in range(self.config.passes):
            layer = turn % len(plans)
            x = x + embedded if turn and not layer else x
            cache, observer = caches[turn] if caches else None, observers[turn] if observers else None
            attention = partial(self.attend, layer, plans[layer], rows, cache=cache, observer=observer)
            narrows = wanted is not None and turn == self.config.passes - 1 and not self.config.convolution
            x = self.blocks[layer](x, rows, attention, wanted if narrows else None, shares[narrows], cache)
        if wanted is not None and self.config.convolution:
            x = x[rows.pack(wanted)]
        return self.final_norm(x)

    def forward(
        self, tokens: Tensor, ids: Tensor, real: Tensor | None = None, caches: Sequence[Cache] | None = None
    ) -> Tensor:
        """Compute logits (batch, n, vocabulary) for tokens (batch, n) with IDs (b, n, levels). Padding gets zeros."""
        logits = self.head(self.features(self.embed(tokens, ids), ids, real, None, caches))
        return Packing(tokens.shape[0], tokens.shape[1], real).unpack(logits)

    def new_caches(self, length: int) -> list[Cache]:
        return [Cache(length) for _ in range(self.config.passes)]

    def attend(self, layer: int, plan: AttentionPlan, rows: Packing, *inputs: Tensor, **options: Any) -> Tensor:
        """Run one layer's attention on a block's queries, keys, values and normalized input."""
        q, k, v, hidden = inputs
        return attend_layer(
            q.to(v.dtype),  # under autocast, a norm on q and k returns float32
            k.to(v.dtype),
            v,
            self.chains[layer],
            plan,
            layer=layer,
            scale=None if self.config.scale_scores else 1.0,
            hidden=rows.unpack(hidden) if self._takes_notes[layer] else None,
            zero_padding=False,
            **options,
        )
