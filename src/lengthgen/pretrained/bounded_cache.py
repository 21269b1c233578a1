"""Drops from transformers' cache the keys that a pattern will never show again."""

from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from lengthgen.pretrained.model_info import GLOBAL, UnsupportedError
from lengthgen.pretrained.override import AttentionOverride, needed_slots


def bound(given: dict[str, Any], override: AttentionOverride, config: Any) -> None:
    """Shrink the cache among the arguments of a pass.

    That is done before a pass and not after it, so that assisted decoding can take back the tokens of the last one.
    """
    cache = next((value for value in given.values() if isinstance(value, DynamicCache)), None)
    mask = given.get("attention_mask")
    if cache is None or not override.pattern.uses("earliest") or not (mask is None or getattr(mask, "ndim", 0) == 2):
        return
    spared = [kind != GLOBAL for kind in config.layer_types] if override.spares_local_layers else None
    places = [place for place, layer in enumerate(cache.layers) if _can_bound(layer) and not (spared and spared[place])]
    if not places:
        return
    past = cache.layers[places[0]].get_seq_length()
    real = torch.ones(1, past, dtype=torch.bool) if mask is None else mask[:, :past].bool().cpu()
    needed = needed_slots(override.pattern, (real.cumsum(1) - 1).where(real, -1))
    for place in places:
        # A layer with a window of its own stays as it is until ours proves to be the smaller.
        if not isinstance(cache.layers[place], _BoundedLayer) and len(needed) < past:
            cache.layers[place] = _BoundedLayer(cache.layers[place])
        if isinstance(layer := cache.layers[place], _BoundedLayer):
            layer.keep(needed)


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
        """The place of each key that it holds, among all that it has seen."""

    def get_seq_length(self) -> int:
        return self.seen

    def update(self, key_states: Tensor, *others: Any, **options: Any) -> Any:
        start, self.seen = self.seen, self.seen + key_states.shape[-2]
        self.slots = torch.cat([self.slots, torch.arange(start, self.seen)])
        return super().update(key_states, *others, **options)

    def keep(self, slots: Tensor) -> None:
        if len(places := torch.isin(self.slots, slots).nonzero()[:, 0]) < len(slots):
            raise UnsupportedError("this cache has dropped tokens that are needed again. Start a new one.")
        if len(places) < len(self.slots):
            self.slots, places = slots, places.to(self.keys.device)
            self.keys, self.values = self.keys.index_select(-2, places), self.values.index_select(-2, places)

    def crop(self, tokens: int) -> None:
        """Take back as many tokens as a negative number says, or all after a positive one."""
        self.seen = min(self.seen, tokens) if tokens > 0 else max(self.seen + tokens, 0)
        self.keep(self.slots[self.slots < self.seen])

    def reset(self) -> None:
        self.seen, self.slots, self.is_initialized = 0, self.slots[:0], False
