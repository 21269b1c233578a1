"""Routes a model's attention through ours, by transformers' attention and mask interfaces."""

import copy
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lengthgen.pretrained.model_info import UnsupportedError, text_decoder
from lengthgen.pretrained.override import AttentionOverride, LayerMask, positions_of

_NAME = "lengthgen"
_ATTRIBUTE = "_lengthgen_override"


def connect(model: Any, body: Any, override: AttentionOverride, undo: ExitStack) -> None:
    """Route the attention of a model's text decoder through `override` until `undo` closes.

    The model gets a config of its own meanwhile, since another model may share the original.
    `body` is the part of the model that is given the inputs, as `SelfCheck` finds it.
    """
    from transformers import AttentionInterface, AttentionMaskInterface

    AttentionInterface.register(_NAME, torch.compiler.disable(_attention))
    AttentionMaskInterface.register(_NAME, torch.compiler.disable(_mask))
    decoder = text_decoder(model)
    copies: dict[int, Any] = {}  # modules that share a config share its copy
    for module in dict.fromkeys([model, body, *decoder.modules()]):
        vars(module)[_ATTRIBUTE] = override
        undo.callback(vars(module).pop, _ATTRIBUTE)
        config = vars(module).get("config")
        if hasattr(config, "_attn_implementation"):
            module.config = copy.deepcopy(config, copies)
            module.config._attn_implementation = _NAME
            undo.callback(setattr, module, "config", config)
    hook = partial(torch.compiler.disable(_before_pass), decoder)
    undo.callback(body.register_forward_pre_hook(hook, with_kwargs=True).remove)


def _before_pass(decoder: Any, body: Any, arguments: Any, given: dict[str, Any]) -> None:
    """Refuse a pass that would get round our attention, and drop from its cache the keys that are no longer needed."""
    from lengthgen.pretrained.bounded_cache import bound_cache  # it imports transformers

    found = decoder.config._attn_implementation
    if found != _NAME:
        raise UnsupportedError(
            f'this extension computes attention itself, so it cannot be set to "{found}". Undo the extension first.'
        )
    if given.get("output_attentions") or decoder.config.output_attentions:
        raise UnsupportedError("this extension never writes out the attention weights, so it has no output_attentions")
    bound_cache(given, getattr(body, _ATTRIBUTE), decoder.config)


def _mask(
    batch_size: int,
    kv_length: int,
    mask_function: Callable[..., Tensor],
    attention_mask: Tensor | None = None,
    kv_offset: int = 0,
    local_size: int | None = None,
    **others: Any,
) -> Tensor:
    """Return a packed `LayerMask`, as a function of transformers' mask interface."""
    if "cache_position" in others:  # early 5.x releases
        slots = others["cache_position"]
    else:
        slots = torch.arange(others["q_length"], device=others.get("device")) + others["q_offset"]
    end = int(slots[-1]) + 1
    real = torch.ones(batch_size, end, dtype=torch.bool, device=slots.device)
    if attention_mask is not None:
        if attention_mask.shape[1] < end:
            raise UnsupportedError(f"attention_mask covers {attention_mask.shape[1]} tokens, and there are {end}")
        real = attention_mask[:, :end].bool()
    reach = local_size or end
    chunked = local_size is not None and reach == getattr(others.get("config"), "attention_chunk_size", None)

    # The model's own mask is compared with the expected mask at the first and the last query.
    rows = torch.arange(batch_size, device=slots.device)[:, None, None]
    queries = slots[[0, -1], None]
    keys = torch.arange(kv_offset, end, device=slots.device)
    if chunked:
        first = real.int().argmax(1)[rows]  # chunks start after the padding
        near = (queries - first) // reach == (keys - first) // reach
    else:
        near = queries - keys < reach
    own = mask_function(rows, torch.zeros_like(rows[:1]), queries[None], keys[None, None])
    if (own != ((keys <= queries) & near)).any():
        raise UnsupportedError(
            "its mask is neither causal nor a sliding window. Gaps in position_ids are read as document boundaries."
        )
    return LayerMask(positions_of(real)[:, kv_offset:], local_size or 0, chunked).pack()


def _attention(module: Any, q: Tensor, k: Tensor, v: Tensor, attention_mask: Any, **others: Any) -> tuple[Tensor, None]:
    """Compute one layer's attention, as a function of transformers' attention interface."""
    if others.get("dropout"):
        raise UnsupportedError("the model is in training mode with attention dropout; call model.eval()")
    if not isinstance(attention_mask, Tensor) or attention_mask.dtype != torch.int64 or attention_mask.shape[2] != 2:
        raise UnsupportedError("attention got a custom mask; only a (batch, tokens) attention_mask is supported")
    override: AttentionOverride = getattr(module, _ATTRIBUTE)
    return override.attend(module, q, k, v, attention_mask, others).transpose(1, 2).contiguous(), None
