"""Routes a model's attention through ours, by transformers' attention and mask interfaces."""

import copy
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from lengthgen.attention import AttentionPlan, Encoding, Observer, Pattern, Shape, attend_layer, plan_attention
from lengthgen.attention.pattern import CausalPattern
from lengthgen.pretrained.model_info import UnsupportedError
from lengthgen.pretrained.remaps import SlidingLayerPattern

_NAME = "lengthgen"
_ATTRIBUTE = "_lengthgen_override"
_UNSUPPORTED_ARGUMENTS = {
    "softcap": "caps its attention scores",
    "s_aux": "has learned attention sinks",
    "dropout": "is in training mode with attention dropout; call model.eval()",
}


@dataclass
class AttentionOverride:
    """The pattern, the encoding and the observers that take over one model's attention."""

    pattern: Pattern = field(default_factory=lambda: CausalPattern(Pattern.Config()))
    make_encoding: Callable[[Shape], Encoding] | None = None
    """Builds the encoding for a layer's shape. None leaves positions to the model."""
    observers: Iterator[Observer] | None = None
    """The observers, of which each call of attention takes the next."""
    _encodings: dict[Shape, Encoding] = field(default_factory=dict)
    _plans: WeakIdKeyDictionary = field(default_factory=WeakIdKeyDictionary)

    def plan(self, mask: Tensor) -> AttentionPlan:
        """The plan for what `_mask` returned. Layers that are given one mask share it while the mask lives."""
        if mask not in self._plans:
            positions, window = mask[:, 0, 0], int(mask[0, 0, 1, 0])
            real, (batch, keys) = positions >= 0, positions.shape
            dropped = (positions.amax(1, keepdim=True) + 1 - real.sum(1, keepdim=True)).clamp(min=0)
            slides = window and (keys > window or dropped.any())
            self._plans[mask] = plan_attention(
                SlidingLayerPattern(self.pattern, window) if slides else self.pattern,
                (batch, keys),
                mask.device,
                padding=real,
                dropped=dropped if dropped.any() else None,
            )
        return self._plans[mask]

    def encoding(self, q: Tensor) -> Encoding | None:
        shape = Shape(q.shape[1], q.shape[3], q.shape[1] * q.shape[3])
        if self.make_encoding is not None and shape not in self._encodings:
            self._encodings[shape] = self.make_encoding(shape)
        return self._encodings.get(shape)


def connect(model: Any, override: AttentionOverride, undo: ExitStack) -> None:
    """Route the model's attention through `override` until `undo` closes.

    The model gets a config of its own meanwhile, since another model may share the original.
    """
    from transformers import AttentionInterface, AttentionMaskInterface

    AttentionInterface.register(_NAME, _attention)
    AttentionMaskInterface.register(_NAME, _mask)
    copies: dict[int, Any] = {}
    for module in model.modules():
        vars(module)[_ATTRIBUTE] = override
        undo.callback(vars(module).pop, _ATTRIBUTE)
        if hasattr(config := vars(module).get("config"), "_attn_implementation"):
            if id(config) not in copies:
                copies[id(config)] = copy.deepcopy(config)
                copies[id(config)]._attn_implementation = _NAME
            module.config = copies[id(config)]
            undo.callback(setattr, module, "config", config)


def _mask(
    batch_size: int,
    kv_length: int,
    mask_function: Callable[..., Tensor],
    attention_mask: Tensor | None = None,
    kv_offset: int = 0,
    local_size: int | None = None,
    **others: Any,
) -> Tensor:
    """Return what stands in for a dense mask: each key's position, -1 on padding, and the layer's window.

    It is (batch, 1, 2, keys), since transformers hands on any 4-D tensor untouched.
    """
    if "cache_position" in others:  # early 5.x releases
        slots = others["cache_position"]
    else:
        slots = torch.arange(others["q_length"], device=others.get("device")) + others["q_offset"]
    end = int(slots[-1]) + 1
    keys = torch.arange(kv_offset, end, device=slots.device)
    real = torch.ones(batch_size, end, dtype=torch.bool, device=slots.device)
    if attention_mask is not None:
        if attention_mask.shape[1] < end:
            raise UnsupportedError(f"attention_mask covers {attention_mask.shape[1]} tokens, and there are {end}")
        real = attention_mask[:, :end].bool()
    rows, ends = torch.arange(batch_size, device=slots.device)[:, None, None], slots[[0, -1], None]
    wanted = mask_function(rows, torch.zeros_like(rows[:1]), ends[None], keys[None, None])
    if (wanted != ((keys <= ends) & (ends - keys < (local_size or end)))).any():
        raise UnsupportedError(
            "its mask is neither causal nor a sliding window. Gaps in position_ids are read as document boundaries."
        )
    positions = (real.cumsum(1) - 1).where(real, -1)[:, kv_offset:]
    return torch.stack([positions, torch.full_like(positions, local_size or 0)], 1)[:, None]


def _attention(
    module: Any, q: Tensor, k: Tensor, v: Tensor, attention_mask: Any, scaling: float | None = None, **others: Any
) -> tuple[Tensor, None]:
    """Compute one layer's attention, as a function of transformers' attention interface."""
    for name, meaning in _UNSUPPORTED_ARGUMENTS.items():
        if isinstance(value := others.get(name), Tensor) or value:
            raise UnsupportedError(f"the model {meaning}")
    if not isinstance(attention_mask, Tensor) or attention_mask.dtype != torch.int64 or attention_mask.shape[2] != 2:
        raise UnsupportedError("attention got a custom mask; only a (batch, tokens) attention_mask is supported")
    override: AttentionOverride = getattr(module, _ATTRIBUTE)
    plan = override.plan(attention_mask.to(q.device))
    k, v = (x[:, :, : len(plan.keys)].to(q.dtype) for x in (k, v))  # a static cache has unused room after these
    observer = None if override.observers is None else next(override.observers)
    out = attend_layer(q, k, v, override.encoding(q), plan, scale=scaling, observer=observer)
    return out.transpose(1, 2).contiguous(), None
