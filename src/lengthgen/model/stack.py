"""Runs decoders that differ only in their weights as one model, on inputs of static shape.

The rows of the first decoder come first, then those of the second, and so on. Each decoder keeps its own weights, which
are stacked anew in every pass, so it is optimized and saved as if it were alone.
"""

from collections.abc import Sequence
from copy import copy
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from lengthgen.attention import AttentionPlan
from lengthgen.config.registry import built_in_kind
from lengthgen.model.block import CausalConvolution, Noise, Packing, TransformerBlock
from lengthgen.model.decoder import Decoder, run_layers

IGNORED = -100
"""The target of a token whose loss does not count."""


class DecoderStack(nn.Module):
    """Computes each decoder's loss on its own rows. Padding must lie on the right, and is computed like any token."""

    def __init__(self, decoders: Sequence[Decoder]) -> None:
        super().__init__()
        self.decoders: Any = nn.ModuleList(decoders)
        by_layer = zip(*(decoder.blocks for decoder in decoders), strict=True)
        self.blocks = nn.ModuleList(_stacked(blocks) for blocks in by_layer)
        self.final_norm = _stacked([decoder.final_norm for decoder in decoders])
        self.head = _stacked([decoder.head for decoder in decoders])

        parts = [part for chain in decoders[0].chains for part in chain.parts()] + decoders[0].positions.on_input
        in_attention = [part for part in parts if part.acts_in_attention()]
        self.shares_attention = all(built_in_kind(part) and not part.state_dict() for part in in_attention)
        """Whether attention is the same function for all decoders, so that one call serves all their rows."""
        self.is_traceable = all(built_in_kind(part) for part in parts)
        """Whether the compiler is known to take the whole pass as one graph."""

    def forward(
        self, tokens: Tensor, ids: Tensor, targets: Tensor, plans: list[list[AttentionPlan]], noise: list[Noise]
    ) -> Tensor:
        """Return each decoder's summed loss.

        `plans` holds the static plans of all layers for each decoder, or just once if attention is shared.
        """
        count = len(self.decoders)
        config = self.decoders[0].config
        own_ids = [ids] * count if len(ids) == 1 else ids.chunk(count)
        own_tokens = tokens.chunk(count)
        x = _join([decoder.embed(own_tokens[n], own_ids[n]) for n, decoder in enumerate(self.decoders)])
        index = _join([own[0].keys.index for own in plans]) if plans[0][0].is_packed else None
        rows = Packing(tokens.shape[0], tokens.shape[1], index=index)

        def apply_layer(x: Tensor, loop: int, layer: int) -> Tensor:
            attend = partial(self._attend, layer, plans)
            return self.blocks[layer](x, rows, attend, noise[loop * config.layers + layer])

        x = run_layers(rows.pack(x), config.layers, config.loops, apply_layer)
        logits = self.head(self.final_norm(x)).float()
        losses = functional.cross_entropy(logits, targets.flatten(), ignore_index=IGNORED, reduction="none")
        return losses.view(count, -1).sum(1)

    def _attend(self, layer: int, plans: list[list[AttentionPlan]], *inputs: Tensor) -> Tensor:
        q, k, v, hidden = (x.chunk(len(plans)) for x in inputs)
        rows = Packing(k[0].shape[0], k[0].shape[2])
        outputs = []
        for n, own_plans in enumerate(plans):
            out = self.decoders[n].attend(layer, own_plans[layer], rows, q[n], k[n], v[n], hidden[n])
            outputs.append(out.transpose(1, 2))  # joined in the layout that the block reads, which saves a copy
        return _join(outputs).transpose(1, 2)


def _join(pieces: list[Tensor]) -> Tensor:
    return pieces[0] if len(pieces) == 1 else torch.cat(pieces)


def _stacked(modules: Sequence[Any]) -> nn.Module:
    """Make a module that applies each of the modules to its own equal part of a flat list of tokens."""
    first = modules[0]
    if len(modules) == 1 or isinstance(first, nn.Identity):
        return first
    if isinstance(first, TransformerBlock):
        # A block with stacked children runs the block's own `forward`, which so is written only once.
        block = copy(first)
        names = [name for name, _ in first.named_children()]
        block._modules = {name: _stacked([getattr(module, name) for module in modules]) for name in names}
        return block
    if isinstance(first, nn.Linear):
        return _Linears(modules)
    if isinstance(first, nn.RMSNorm | nn.LayerNorm):
        return _Norms(modules)
    if isinstance(first, CausalConvolution):
        return _Convolutions(modules)
    return _OneByOne(modules)


def _stack_weights(modules: nn.ModuleList, name: str) -> Tensor:
    return torch.stack([getattr(module, name) for module in modules])


class _OneByOne(nn.ModuleList):
    def forward(self, x: Tensor) -> Tensor:
        return torch.cat([module(own) for module, own in zip(self, x.chunk(len(self)), strict=True)])


class _Linears(nn.ModuleList):
    def forward(self, x: Tensor) -> Tensor:
        x = x.unflatten(0, (len(self), -1))
        weight = _stack_weights(self, "weight").mT
        if self[0].bias is None:
            return (x @ weight).flatten(0, 1)
        return torch.baddbmm(_stack_weights(self, "bias")[:, None], x, weight).flatten(0, 1)


class _Norms(nn.ModuleList):
    def forward(self, x: Tensor) -> Tensor:
        first: Any = self[0]
        normalize = functional.rms_norm if isinstance(first, nn.RMSNorm) else functional.layer_norm
        out = normalize(x, first.normalized_shape, eps=first.eps).reshape(len(self), -1, x.shape[-1])
        out = out * _stack_weights(self, "weight")[:, None]
        if getattr(first, "bias", None) is not None:
            out = out + _stack_weights(self, "bias")[:, None]
        return out.view(x.shape)


class _Convolutions(nn.ModuleList):
    def forward(self, x: Tensor, rows: Packing, cache: None) -> Tensor:
        count = len(self)
        indices = [None] * count if rows.index is None else rows.index.chunk(count)
        outputs = []
        for convolution, own, index in zip(self, x.chunk(count), indices, strict=True):
            outputs.append(convolution(own, Packing(rows.batch // count, rows.columns, index=index), cache))
        return torch.cat(outputs)
