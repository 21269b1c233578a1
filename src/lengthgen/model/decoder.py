"""The decoder: token table, positions, blocks and output head."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from lengthgen.attention import (
    AttentionPlan,
    Cache,
    Call,
    Observer,
    Pattern,
    Shape,
    Tokens,
    attend_layer,
    plan_attention,
)
from lengthgen.config.registry import built_in_kind
from lengthgen.encodings.learned import Learned
from lengthgen.model.block import Noise, Packing, Share, TransformerBlock, columns_from_first, draw_noise, make_linear
from lengthgen.model.config import ModelConfig
from lengthgen.model.layers import AttentionChoices, Positions
from lengthgen.model.norms import make_norm
from lengthgen.model.products import linear

_READING_VECTORS = ("transform", "rescore_rows", "_products")
"""The hooks that are given queries or keys."""
_FEWEST_SPARED_PAIRS = 2**15
"""The pairs of a query and a key that moving rows must spare, to repay a second plan."""


class TiedHead(nn.Module):
    """Computes the logits h Eᵀ from the token table E, over sqrt(width) if `scaled`. It has no weights of its own."""

    def __init__(self, tokens: nn.Embedding, scaled: bool) -> None:
        super().__init__()
        self._tokens = (tokens,)  # in a tuple, so that the table is not stored a second time
        self.out_features = tokens.num_embeddings
        self.scale = tokens.embedding_dim**-0.5 if scaled else 1.0

    @property
    def weight(self) -> Tensor:
        return self._tokens[0].weight

    def forward(self, features: Tensor) -> Tensor:
        return linear(features * self.scale, self.weight)


def run_layers(x: Tensor, layers: int, loops: int, apply_layer: Callable[[Tensor, int, int], Tensor]) -> Tensor:
    """Send the embedded input through all layers, `loops` times, by calling `apply_layer(x, loop, layer)`."""
    embedded = x
    for loop in range(loops):
        if loop:
            x = x + embedded
        for layer in range(layers):
            x = apply_layer(x, loop, layer)
    return x


class Decoder(nn.Module):
    """A decoder-only Transformer with any encodings, pattern and weighting in each layer."""

    def __init__(self, config: ModelConfig, vocabulary: int, choices: AttentionChoices, levels: int = 1) -> None:
        super().__init__()
        self.config = config = config.settled()
        assert config.head_dim is not None
        shape = Shape(config.heads, config.head_dim, config.width, levels, layers=config.layers)
        self._scale = config.head_dim**-0.5 if config.scale_scores else 1.0
        self.patterns = choices.patterns(config.layers)
        self.tokens = nn.Embedding(vocabulary, config.width)
        nn.init.normal_(self.tokens.weight, std=config.token_std)
        self.blocks = nn.ModuleList(self._make_blocks(shape))
        self.final_norm = make_norm(config)
        self.head: TiedHead | nn.Linear
        if config.tie_head:
            self.head = TiedHead(self.tokens, config.scale_head)
        else:
            self.head = make_linear(config, config.width, vocabulary)
        self.positions = Positions(choices, shape)  # last, so that one seed gives all methods the same other weights
        self.chains = self.positions.chains
        self._takes_notes = [any(part.uses("note") for part in chain.parts()) for chain in self.chains]
        if config.orthogonal and not self.tokens.weight.is_meta:
            self._start_orthogonal()

    def _make_blocks(self, shape: Shape) -> list[nn.Module]:
        return [TransformerBlock(self.config) for _ in range(shape.layers)]

    def _start_orthogonal(self) -> None:
        """Draw the tables and the key matrices again, so that attention confuses no IDs that training keeps apart."""
        tables = [part.table for part in self.positions.modules() if isinstance(part, Learned)]
        _make_orthogonal([self.tokens.weight, *tables])
        for block in self.blocks:
            if isinstance(block, TransformerBlock):
                for head in block.key.weight.detach().chunk(self.config.key_heads):
                    _make_orthogonal([head])

    def bounding_patterns(self) -> list[Pattern] | None:
        """The pattern of each block that a token goes through. None if something else may look further back."""
        for chain in self.chains:
            # A note may carry anything from earlier tokens. Forgetting reads only the gates between key and query.
            if any(part.uses("note") and built_in_kind(part) != "forgetting" for part in chain.parts()):
                return None
        return self.patterns * self.config.loops

    def plans(self, size: tuple[int, int], device: torch.device, **positions: Any) -> list[AttentionPlan]:
        """Make each layer's plan for one batch. Layers with the same pattern share a plan."""
        distinct = {id(pattern): pattern for pattern in self.patterns}
        made = {key: plan_attention(pattern, size, device, **positions) for key, pattern in distinct.items()}
        return [made[id(pattern)] for pattern in self.patterns]

    def new_caches(self, length: int) -> list[Cache]:
        return [Cache(length) for _ in range(self.config.passes)]

    def forward(
        self, tokens: Tensor, ids: Tensor, real: Tensor | None = None, caches: Sequence[Cache] | None = None
    ) -> Tensor:
        """Compute logits (batch, n, vocabulary) for tokens (batch, n) with IDs (b, n, levels). Padding gets zeros."""
        logits = self.head(self.features(self.embed(tokens, ids), ids, real, None, caches))
        return Packing(tokens.shape[0], tokens.shape[1], real).unpack(logits)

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
        shares: tuple[Share, Share] | None = None,
        documents: Tensor | None = None,
        stand_in: Tokens | None = None,
    ) -> Tensor:
        """Run the blocks on embedded inputs, and return what the head reads: (tokens, width), in row order.

        The result covers the `wanted` tokens, or else the `real` tokens, or else all. For a part of a batch, `shares`
        places its real and its wanted tokens in the whole batch. `documents` numbers the documents that rows hold.
        `stand_in` has the tokens' places in a long input, on the CPU.
        """
        config = self.config
        size = (x.shape[0], x.shape[1])
        last = caches[0].last if caches else None
        if stand_in is None:
            plans = self.plans(size, x.device, ids=ids, padding=real, documents=documents, last=last)
        else:
            plans = [AttentionPlan(pattern, stand_in, size[1]).sent_to(x.device) for pattern in self.patterns]
        rows = Packing(*size, real, plans[0].keys.index if plans[0].is_packed else None)

        def apply_layer(x: Tensor, loop: int, layer: int) -> Tensor:
            turn = loop * config.layers + layer
            cache = caches[turn] if caches else None
            observer = observers[turn] if observers else None
            outputs = wanted if config.narrows_at(turn) else None
            noise = self._noise(x, outputs, shares)
            if outputs is not None and self.training and x.is_cpu and cache is None and observer is None:
                return self._train_last_block(x, ids, rows, plans[layer], noise, outputs)
            attend = partial(self.attend, layer, plans[layer], rows, cache=cache, observer=observer)
            return self.blocks[layer](x, rows, attend, noise, outputs, cache)

        x = rows.pack(x)
        x = run_layers(x, config.layers, config.loops, apply_layer)
        if wanted is not None and not config.narrows_at(config.passes - 1):
            x = x[rows.pack(wanted)]
        return self.final_norm(x)

    def _train_last_block(
        self, x: Tensor, ids: Tensor, rows: Packing, plan: AttentionPlan, noise: Noise, wanted: Tensor
    ) -> Tensor:
        """Run the last block for the `wanted` tokens, with the shortcuts that pay on a CPU where those are few."""
        layer = self.config.layers - 1
        if rows.mask is not None and plan.padded_on_right and not plan.is_packed:
            # Answers end their rows. With the padding on the left they share their columns, and fewer queries do.
            moved = rows.moved_right(wanted)
            spared = columns_from_first(wanted) - columns_from_first(moved)
            if spared * rows.batch * rows.columns >= _FEWEST_SPARED_PAIRS:
                size = (rows.batch, rows.columns)
                real = rows.moved_right(rows.mask)
                plan = plan_attention(plan.pattern, size, x.device, ids=rows.moved_right(ids), padding=real)
                rows = Packing(*size, real)
                wanted = moved
        may_absorb = not any(part.uses(hook) for part in self.chains[layer].parts() for hook in _READING_VECTORS)
        return self.blocks[layer](x, rows, partial(self.attend, layer, plan, rows), noise, wanted, None, may_absorb)

    def _noise(self, x: Tensor, wanted: Tensor | None, shares: tuple[Share, Share] | None) -> Noise:
        """Draw one block's noise, for the `wanted` tokens or else for all of `x`."""
        if not (self.training and self.config.is_noisy):
            return Noise()
        if wanted is None:
            share = shares[0] if shares else Share(len(x))
        else:
            share = shares[1] if shares else Share(int(wanted.sum()))
        return draw_noise(self.config, share, x.device)

    def attend(self, layer: int, plan: AttentionPlan, rows: Packing, *inputs: Tensor, **options: Any) -> Tensor:
        """Run one layer's attention on a block's queries, keys, values and normalized input."""
        q, k, v, hidden = inputs
        read = rows.unpack(hidden) if self._takes_notes[layer] else None
        call = Call(self.chains[layer], scale=self._scale, hidden=read, layer=layer, zero_padding=False, **options)
        # Under autocast, a norm on q and k returns float32.
        return attend_layer(q.to(v.dtype), k.to(v.dtype), v, call, plan)


@torch.no_grad()
def _make_orthogonal(matrices: Sequence[Tensor]) -> None:
    """Draw matrices of one width again, with all their rows orthogonal. Each keeps its root mean square.

    If there are more rows than channels, the columns are orthogonal instead.
    """
    width = matrices[0].shape[-1]
    counts = [matrix.numel() // width for matrix in matrices]
    drawn = nn.init.orthogonal_(torch.empty(sum(counts), width), max(sum(counts), width) ** 0.5)
    for matrix, rows in zip(matrices, drawn.split(counts), strict=True):
        matrix.copy_(rows.view_as(matrix) * matrix.square().mean().sqrt())
