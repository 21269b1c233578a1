"""The keys and values that decoding keeps from one call to the next."""

import operator
from collections.abc import Iterable
from copy import deepcopy
from typing import Any, Self
from uuid import uuid4

import torch
from torch import Tensor

from lengthgen.attention.encoding import Encoding, Notes
from lengthgen.attention.pattern import Pattern
from lengthgen.attention.tile import Tokens
from lengthgen.errors import InputError


class Cache:
    """Holds one attention layer's keys and values while decoding. Give each layer its own, and pass only new tokens.

    Keys are kept unrotated, and dropped once the pattern can no longer need them. `len(cache)` is the
    number kept. `length` is the final number of tokens, which only length-dependent RoPE scalings need.
    """

    def __init__(self, length: int | None = None) -> None:
        if isinstance(length, float) and length.is_integer():
            length = int(length)
        if length is not None and not hasattr(length, "__index__"):
            raise InputError(f"should be a whole number, not {length!r}", "length")
        self.length = None if length is None else operator.index(length)
        self.memory: dict[str, Any] = {}
        """The pattern's own index of the keys."""
        self.last_inputs: dict[str, Tensor] = {}
        """What each of the layer's convolutions needs of the newest tokens."""
        self.last: Tokens | None = None
        """The newest token, which the next call continues from."""
        self._size = 0
        self._fields: dict[Any, Tensor] = {}
        """The keys, values, positions and notes, each as (batch, room, ...). The first `_size` tokens are in use."""
        self._setup: dict[str, Any] = {}

    def __len__(self) -> int:
        return self._size

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """Copy the cache, to go on from the same tokens in two ways. Gradients still reach those tokens."""
        tensors = [*self._fields.values(), *self.last_inputs.values()]
        if self.last is not None:
            tensors += self.last.notes.values()
        memo.update({id(x): x.clone() for x in tensors})  # `deepcopy` refuses a tensor that autograd has computed
        copy = type(self).__new__(type(self))
        vars(copy).update(deepcopy(vars(self), memo))
        return copy

    def __copy__(self) -> Self:
        """As `copy.deepcopy`, since two caches that shared their tensors would overwrite each other's keys."""
        return deepcopy(self)

    def last_notes(self, parts: list[Encoding]) -> Notes:
        """The newest token's note from each of these encodings that takes notes. An empty cache has none."""
        if self.last is None:
            return {}
        names = _note_names(part for part in parts if part.uses("note"))
        if set(names.values()) != self.last.notes.keys():
            raise InputError("this cache was filled under another encoding. Use a new Cache for each layer.")
        return {part: self.last.notes[name] for part, name in names.items()}

    def require(self, **setup: Any) -> None:
        """Refuse a call that does not continue the ones before it."""
        if self._setup and setup != self._setup:
            name = next(name for name in setup if setup[name] != self._setup[name])
            raise InputError(
                f"this cache was filled with {name} = {self._setup[name]}, not {setup[name]}. "
                "Use a new Cache for each layer and each sequence."
            )
        self._setup = setup

    def extend(self, k: Tensor, v: Tensor, new: Tokens, notes: Notes) -> tuple[Tensor, Tensor, Tokens, Notes]:
        """Store the keys, values, positions and notes of new tokens, and return those of all tokens."""
        batch = k.shape[0]
        names = _note_names(notes)
        new = Tokens(new.index, new.ids, new.real, {names[part]: note for part, note in notes.items()})
        fields = {"k": k.transpose(1, 2), "v": v.transpose(1, 2), "index": new.index, "ids": new.ids, **new.notes}
        if new.real is not None or "real" in self._fields:  # it is stored only once there has been padding
            fields["real"] = new.index >= 0 if new.real is None else new.real
            if self._size and "real" not in self._fields:
                self._fields["real"] = k.new_ones((batch, self._size), dtype=torch.bool)
        for name, values in fields.items():
            self._append(name, values, batch)
        self._size += len(new)
        newest = new if len(new) == 1 else new[-1:]
        self.last = newest.map(Tensor.clone)

        held = {name: values.narrow(1, 0, self._size) for name, values in self._fields.items()}
        keys = Tokens(held["index"], held["ids"], held.get("real"))
        notes = {part: held[name] for part, name in names.items()}
        return held["k"].transpose(1, 2), held["v"].transpose(1, 2), keys, notes

    def evict(self, pattern: Pattern, keys: Tokens) -> None:
        """Drop the keys that no later token can see."""
        assert self.last is not None
        earliest = pattern.earliest(self.last.index + 1)
        if earliest is None:
            return
        needed = (keys.index >= earliest) | (keys.index < pattern.sinks)
        if keys.real is not None:
            needed &= keys.real
        slots = needed.any(0).nonzero()[:, 0]
        if len(slots) < self._size:
            self._fields = {name: values.index_select(1, slots) for name, values in self._fields.items()}
            self._size = len(slots)

    def _append(self, name: Any, values: Tensor, batch: int) -> None:
        """Write new values after those of a field, which is moved to a larger tensor if need be."""
        size = self._size
        end = size + values.shape[1]
        store = self._fields.get(name)
        # A backward pass may need the earlier contents as they were, so then nothing is written in place.
        recorded = torch.is_grad_enabled()
        frozen = store is not None and store.is_inference() and not torch.is_inference_mode_enabled()
        if store is None or end > store.shape[1] or recorded or frozen:
            room = end if recorded else 2 * end
            if self.length is not None and end <= self.length:
                room = min(room, self.length)
            grown = values.new_empty((batch, room, *values.shape[2:]))
            if store is not None:
                grown[:, :size] = store[:, :size]
            store = self._fields[name] = grown
        store.narrow(1, size, end - size).copy_(values)


def _note_names(parts: Iterable[Encoding]) -> dict[Encoding, tuple[int, str]]:
    """Name each encoding's notes in a way that survives copying or pickling the cache, the encoding or both."""
    return {part: (place, vars(part).setdefault("_notes_name", uuid4().hex)) for place, part in enumerate(parts)}
