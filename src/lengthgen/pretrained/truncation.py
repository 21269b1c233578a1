"""Gives a model only the last tokens of each input, under `generate` too."""

from contextlib import ExitStack
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from transformers import DynamicCache
from transformers.cache_utils import DynamicLayer

from lengthgen.pretrained.model_info import CACHE_KEYS, UnsupportedError, cache_among

_POSITIONAL = ("input_ids", "attention_mask", "position_ids", "inputs_embeds", "cache_position", "token_type_ids")
_OF_WHOLE_INPUTS = ("output_attentions", "output_hidden_states")


class _EmbeddingCacheLayer(DynamicLayer):
    """Holds the input embeddings as one more layer of the cache, so that beam search reorders them too.

    Once the input is too long, every token's keys change at each step. The cache then holds this layer alone.
    """

    outgrown = False

    def add(self, embeddings: Tensor) -> Tensor:
        return self.update(embeddings[:, None], embeddings[:, None, :, :1])[0][:, 0]

    def crop(self, tokens: int) -> None:
        if self.outgrown:
            raise UnsupportedError(
                '"truncate" reads several new tokens as one piece, so past its size it cannot check the guesses of '
                "assisted or prompt-lookup decoding"
            )
        super().crop(tokens)


def truncate(body: Any, size: int, first: int, undo: ExitStack) -> None:
    """Make a model's body read a longer input in pieces of `size` from its end, each alone, until `undo` closes."""
    forward = partial(torch.compiler.disable(_forward), body, body.forward, size, first)
    undo.enter_context(patch.object(body, "forward", forward))


def _forward(body: Any, original: Any, size: int, first: int, input_ids: Tensor | None = None, **given: Any) -> Any:
    new = given.get("inputs_embeds") if input_ids is None else body.get_input_embeddings()(input_ids)
    assert new is not None
    cache = cache_among(given.values())
    inputs = _embedding_layer(cache)
    total = inputs.get_seq_length() + new.shape[1]
    if not inputs.outgrown and total <= size:
        output = original(input_ids=input_ids, **given)
        cache = cache_among(output.values())
        if cache is not None:
            inputs.add(new)
            if inputs not in cache.layers:
                cache.layers.append(inputs)
        return output

    rest = {key: value for key, value in given.items() if key not in (*_POSITIONAL, *CACHE_KEYS)}
    real = _real_tokens(given, rest, (len(new), total), new.device)
    inputs.outgrown = True
    output = _read_pieces(original, rest | {"use_cache": False}, inputs.add(new), real, new.shape[1], size, first)
    if cache is None and given.get("use_cache") is not False:
        cache = DynamicCache()
    if cache is not None:
        cache.layers = [inputs]
        output[next(key for key in CACHE_KEYS if key in output.__dataclass_fields__)] = cache
    return output


def _real_tokens(given: dict[str, Any], rest: dict[str, Any], shape: tuple[int, int], device: torch.device) -> Tensor:
    """Find the tokens that are not padding, and refuse arguments that cannot be cut into pieces."""
    mask = given.get("attention_mask")
    positions = given.get("position_ids")
    if mask is not None and (not isinstance(mask, Tensor) or mask.shape != shape):
        raise UnsupportedError(f'"truncate" needs an attention_mask of shape {shape}')
    real = torch.ones(shape, dtype=torch.bool, device=device) if mask is None else mask.bool()
    if positions is not None:
        new = real[:, -positions.shape[-1] :]
        if ((positions.diff() != 1) & new[:, 1:] & new[:, :-1]).any():
            raise UnsupportedError('"truncate" cannot cut packed documents, or any input whose position_ids have gaps')
    for key, value in rest.items():
        if isinstance(value, Tensor) or (value and key in _OF_WHOLE_INPUTS):
            raise UnsupportedError(f'"truncate" reads this input in pieces, so it cannot take {key}')
    return real


def _read_pieces(forward: Any, options: Any, whole: Tensor, real: Tensor, count: int, size: int, first: int) -> Any:
    """Run the model on each piece, and return the last output with the features of the last `count` tokens."""
    start = whole.shape[1] - count
    features = output = None
    for row, mask in enumerate(real):
        kept, others = mask.nonzero()[:, 0].tensor_split([first])
        # Pieces are cut from the end, so that the last token has a full context. Each starts with the kept tokens.
        for end in reversed(range(len(others), 0, first - size) or [0]):
            piece = torch.cat([kept, others[max(end - size + first, 0) : end]])
            asked = piece >= start
            if not asked.any():
                continue
            output = forward(inputs_embeds=whole[row : row + 1, piece], **options)
            found = output.last_hidden_state[0, asked]
            if features is None:
                features = found.new_zeros((len(whole), count, found.shape[-1]))
            features[row, piece[asked] - start] = found
    if output is None:
        raise UnsupportedError("attention_mask hides every new token")
    output.last_hidden_state = features
    return output


def _embedding_layer(cache: Any) -> _EmbeddingCacheLayer:
    if cache is None:
        return _EmbeddingCacheLayer()
    if not isinstance(cache, DynamicCache):
        raise UnsupportedError(f'"truncate" works with the default DynamicCache, not a {type(cache).__name__}')
    if cache.layers and isinstance(cache.layers[-1], _EmbeddingCacheLayer):
        return cache.layers[-1]
    if cache.get_seq_length():
        raise UnsupportedError('this cache was filled before "truncate" was applied. Start a new one.')
    return _EmbeddingCacheLayer()
