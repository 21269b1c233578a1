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
from lengthgen.model.block import TransformerBlock
from lengthgen.model.convolution import CausalConvolution
from lengthgen.model.decoder import Decoder
from lengthgen.model.noise import Noise
from lengthgen.model.packing import Packing

IGNORED = -100
"""In place of a target that does not count."""


class DecoderStack(nn.Module):
    """Computes each decoder's loss on its own rows. Padding must lie on the right, and is computed like any token."""

    def __init__(self, decoders: Sequence[Decoder]) -> None:
        super().__init__()
        self.decoders = nn.ModuleList(decoders)
        self._each = list(decoders)
        self.blocks = nn.ModuleList(stacked(blocks) for blocks in zip(*(each.blocks for each in decoders), strict=True))
        self.final_norm = stacked([each.final_norm for each in decoders])
        self.head = stacked([each.head for each in decoders])
        parts = [part for chain in decoders[0].chains for part in chain.parts()]
        parts += decoders[0].positions.on_input
        self.shares_attention = all(
            not part.acts_in_attention() or (built_in_kind(part) is not None and not part.state_dict())
            for part in parts
        )
        """Whether attention is the same function for all decoders, so that one call serves all their rows."""
        self.is_traceable = all(built_in_kind(part) is not None for part in parts)
        """Whether the compiler is known to take the whole pass as one graph."""

    def forward(
        self,
        tokens: Tensor,
        ids: Tensor,
        targets: Tensor,
        plans: Sequence[Sequence[AttentionPlan]],
        noise: Sequence[Noise],
    ) -> Tensor:
        """Return each decoder's summed loss. A layer has one static plan if attention is shared, or else one each."""
        count, (batch, width) = len(self._each), tokens.shape
        own_ids = [ids] * count if len(ids) == 1 else ids.chunk(count)
        x = _join([each.embed(*own) for each, *own in zip(self._each, tokens.chunk(count), own_ids, strict=True)])
        index = _join([plan.keys.index for plan in plans[0]]) if plans[0][0].is_packed else None
        rows, x = Packing(batch, width, None, index), x.flatten(0, 1)
        embedded = x
        for turn, own_noise in enumerate(noise):
            layer = turn % len(plans)
            x = x + embedded if turn and not layer else x
            x = self.blocks[layer](x, rows, partial(self._attend, layer, plans[layer]), None, own_noise)
        logits = self.head(self.final_norm(x)).float()
        losses = functional.cross_entropy(logits, targets.flatten(), ignore_index=IGNORED, reduction="none")
        return losses.view(count, -1).sum(1)

    def _attend(self, layer: int, plans: Sequence[AttentionPlan], *inputs: Tensor) -> Tensor:
        outputs = []
        for decoder, plan, *own in zip(self._each, plans, *(x.chunk(len(plans)) for x in inputs), strict=False):
            rows = Packing(own[1].shape[0], own[1].shape[2])
            outputs.append(decoder.attend(layer, plan, rows, *own).transpose(1, 2))
        return _join(outputs).transpose(1, 2)


def _join(pieces: list[Tensor]) -> Tensor:
    return pieces[0] if len(pieces) == 1 else torch.cat(pieces)


def stacked(modules: Sequence[Any]) -> nn.Module:
    """Make a module that applies each of these to its own share of a flat list of tokens."""
    first = modules[0]
    if len(modules) == 1 or isinstance(first, nn.Identity):
        return first
    if isinstance(first, TransformerBlock):
        block = copy(first)
        block._modules = {
            name: stacked([getattr(each, name) for each in modules]) for name, _ in first.named_children()
        }
        return block
    return _STACKED.get(type(first), _OneByOne)(modules)


class _OneByOne(nn.ModuleList):
    def forward(self, x: Tensor, *_: Any) -> Tensor:
        return torch.cat([module(own) for module, own in zip(self, x.chunk(len(self)), strict=True)])

    def _stack(self, name: str) -> Tensor:
        return torch.stack([getattr(module, name) for module in self])


class _Linears(_OneByOne):
    def forward(self, x: Tensor, *_: Any) -> Tensor:
        x, weight = x.unflatten(0, (len(self), -1)), self._stack("weight").mT
        out = x @ weight if self[0].bias is None else torch.baddbmm(self._stack("bias")[:, None], x, weight)
        return out.flatten(0, 1)


class _Norms(_OneByOne):
    def forward(self, x: Tensor, *_: Any) -> Tensor:
        first: Any = self[0]
        normalize = functional.rms_norm if isinstance(first, nn.RMSNorm) else functional.layer_norm
        out = normalize(x, first.normalized_shape, eps=first.eps).reshape(len(self), -1, x.shape[-1])
        out = out * self._stack("weight")[:, None]
        return (out if getattr(first, "bias", None) is None else out + self._stack("bias")[:, None]).view(x.shape)


class _Convolutions(_OneByOne):
    def forward(self, x: Tensor, *context: Any) -> Tensor:
        rows, count = context[0], len(self)
        indices = [None] * count if rows.index is None else rows.index.chunk(count)
        shares = zip(self, x.chunk(count), indices, strict=True)
        return torch.cat(
            [mix(own, Packing(rows.batch // count, rows.columns, None, at), None) for mix, own, at in shares]
        )


_STACKED: dict[type, type[_OneByOne]] = {
    nn.Linear: _Linears,
    nn.RMSNorm: _Norms,
    nn.LayerNorm: _Norms,
    CausalConvolution: _Convolutions,
}
