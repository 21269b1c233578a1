"""Drops from transformers' cache the keys that a pattern will never show again."""

from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from lengthgen.pretrained.model_info import GLOBAL, UnsupportedError, cache_among
from lengthgen.pretrained.override import AttentionOverride, needed_slots, positions_of


def bound_cache(given: dict[str, Any], override: AttentionOverride, config: Any) -> None:
    """Shrink the cache among the arguments of a pass.

    This runs before a pass and not after it, so that assisted decoding can take back the tokens of the last pass.
    """
    cache = cache_among(given.values())
    if not isinstance(cache, DynamicCache) or not override.pattern.uses("earliest"):
        return
    mask = given.get("attention_mask")
    if mask is not None and getattr(mask, "ndim", 0) != 2:
        return
    places = [place for place, layer in enumerate(cache.layers) if _can_bound(layer)]
    if override.spares_local_layers:
        places = [place for place in places if config.layer_types[place] == GLOBAL]
    if not places:
        return
    past = cache.layers[places[0]].get_seq_length()
    real = torch.ones(1, past, dtype=torch.bool) if mask is None else mask[:, :past].bool().cpu()
    needed = needed_slots(override.pattern, positions_of(real))
    for place in places:
        # A layer with a window of its own stays as it is until ours proves to be the smaller.
        if not isinstance(cache.layers[place], _BoundedLayer) and len(needed) < past:
            cache.layers[place] = _BoundedLayer(cache.layers[place])
        if isinstance(cache.layers[place], _BoundedLayer):
            cache.layers[place].keep(needed)


def _can_bound(layer: Any) -> bool:
    """Whether a layer has keys, and no window of its own has dropped any."""
    if type(layer) is DynamicSlidingWindowLayer:
        return 0 < layer.get_seq_length() < layer.sliding_window
    return type(layer) in (DynamicLayer, _BoundedLayer) and layer.get_seq_length() > 0


class _BoundedLayer(DynamicLayer):
    """Holds some of a layer's keys, and counts them all."""

    keys: Tensor
    values: Tensor

    def __init__(self, layer: DynamicLayer) -> None:
        self.__dict__.update(vars(layer))
        self.seen = layer.get_seq_length()
        self.slots = torch.arange(self.seen)
        """The place of each key that is held, among all the keys seen."""

    def get_seq_length(self) -> int:
        return self.seen

    def update(self, key_states: Tensor, *others: Any, **options: Any) -> Any:
        count = key_states.shape[-2]
        self.slots = torch.cat([self.slots, torch.arange(self.seen, self.seen + count)])
        self.seen += count
        return super().update(key_states, *others, **options)

    def keep(self, slots: Tensor) -> None:
        places = torch.isin(self.slots, slots).nonzero()[:, 0]
        if len(places) < len(slots):
            raise UnsupportedError("this cache has dropped tokens that are needed again. Start a new one.")
        if len(places) < len(self.slots):
            self.slots = slots
            places = places.to(self.keys.device)
            self.keys = self.keys.index_select(-2, places)
            self.values = self.values.index_select(-2, places)

    def crop(self, tokens: int) -> None:
        """Keep the first `tokens` tokens if that is positive, or else drop the last `-tokens`."""
        self.seen = min(self.seen, tokens) if tokens > 0 else max(self.seen + tokens, 0)
        self.keep(self.slots[self.slots < self.seen])

    def reset(self) -> None:
        self.seen = 0
        self.slots = self.slots[:0]
        self.is_initialized = False
