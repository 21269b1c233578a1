"""Gives a model only the last tokens of each input, under `generate` too."""

from contextlib import ExitStack
from functools import wraps
from typing import Any

import torch
from torch import Tensor
from transformers import Cache, DynamicCache
from transformers.cache_utils import DynamicLayer

from lengthgen.pretrained.model_info import UnsupportedError

_CACHE_KEYS = ("cache", "past_key_values")
_POSITIONAL = ("input_ids", "attention_mask", "position_ids", "inputs_embeds", "cache_position", "token_type_ids")


class _EmbeddingCacheLayer(DynamicLayer):
    """Holds the input embeddings as one more layer of the cache, so that beam search reorders them too.

    Once the input is too long, every token's keys change at each step. The cache then holds this layer alone.
    """

    def add(self, embeddings: Tensor) -> Tensor:
        return self.update(embeddings[:, None], embeddings[:, None, :, :1])[0][:, 0]


def truncate(model: Any, size: int, first: int, undo: ExitStack) -> None:
    """Make the model read a longer input in pieces of `size` from its end, each alone, until `undo` closes."""
    body = model.get_decoder()
    original = body.forward

    @wraps(original)
    def forward(input_ids: Tensor | None = None, **given: Any) -> Any:
        new = given.get("inputs_embeds") if input_ids is None else model.get_input_embeddings()(input_ids)
        assert new is not None
        cache = _cache_among(given.values())
        inputs = _inputs_of(cache)
        outgrown = cache is not None and cache.layers == [inputs]
        if not outgrown and inputs.get_seq_length() + new.shape[1] <= size:
            output = original(input_ids=input_ids, **given)
            if (cache := _cache_among(output.values())) is not None:
                inputs.add(new)
                cache.layers += [inputs] * (inputs not in cache.layers)
            return output

        whole, mask = inputs.add(new), given.get("attention_mask")
        if mask is not None and (not isinstance(mask, Tensor) or mask.shape != whole.shape[:2]):
            raise UnsupportedError(f'"truncate" needs an attention_mask of shape {tuple(whole.shape[:2])}')
        rest = {key: value for key, value in given.items() if key not in (*_POSITIONAL, *_CACHE_KEYS)}
        real = torch.ones_like(whole[..., 0], dtype=torch.bool) if mask is None else mask.bool()
        output = _read_pieces(original, rest | {"use_cache": False}, whole, real, new.shape[1], size, first)
        if cache is None and given.get("use_cache") is not False:
            cache = DynamicCache()
        if cache is not None:
            cache.layers = [inputs]
            output[next(key for key in _CACHE_KEYS if key in output.__dataclass_fields__)] = cache
        return output

    if "forward" in vars(body):  # as under accelerate's device map
        undo.callback(setattr, body, "forward", original)
    else:
        undo.callback(delattr, body, "forward")
    body.forward = forward


def _read_pieces(forward: Any, options: Any, whole: Tensor, real: Tensor, count: int, size: int, first: int) -> Any:
    """Run the model on each piece, and return the last output with the features of the last `count` tokens."""
    start, features, output = whole.shape[1] - count, None, None
    for row, slots in enumerate(mask.nonzero()[:, 0] for mask in real):
        kept, others = slots[:first], slots[first:]
        for end in reversed(range(len(others), 0, first - size) or [0]):
            piece = torch.cat([kept, others[max(end - size + first, 0) : end]])
            if not (asked := piece >= start).any():
                continue
            output = forward(inputs_embeds=whole[row : row + 1, piece], **options)
            found = output.last_hidden_state[0, asked]
            features = found.new_zeros((len(whole), count, found.shape[-1])) if features is None else features
            features[row, piece[asked] - start] = found
    if output is None:
        raise UnsupportedError("attention_mask hides every new token")
    output.last_hidden_state = features
    return output


def _cache_among(values: Any) -> Any:
    return next((value for value in values if isinstance(value, Cache)), None)


def _inputs_of(cache: Any) -> _EmbeddingCacheLayer:
    if cache is None:
        return _EmbeddingCacheLayer()
    if not isinstance(cache, DynamicCache):
        raise UnsupportedError(f'"truncate" works with the default DynamicCache, not a {type(cache).__name__}')
    if cache.layers and isinstance(cache.layers[-1], _EmbeddingCacheLayer):
        return cache.layers[-1]
    if cache.get_seq_length():
        raise UnsupportedError('this cache was filled before "truncate" was applied. Start a new one.')
    return _EmbeddingCacheLayer()
