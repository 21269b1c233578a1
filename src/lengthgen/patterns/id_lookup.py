"""Finds keys by ID: by sorting for a whole sequence, and in a growing table while decoding."""

from collections import defaultdict
from itertools import product
from operator import add

import torch
from torch import Tensor

from lengthgen.attention import Candidates, Tokens

_LAST = 2**62


def search_sorted(queries: Tokens, keys: Tokens, steps: range, sinks: int, most_probes: int) -> Candidates:
    """Find for each query the sinks, and the keys whose ID is the query's plus one of `steps` on every level.

    The levels of an ID are read as the digits of one number. Neighbours on the first level are then one
    range of the sorted numbers, and each combination of steps on the other levels is another range.
    Levels that would overflow or need too many probes are left out, which only adds candidates.
    """
    batch = max(len(keys.ids), len(keys.index))
    low, high = keys.ids.amin((0, 1)).tolist(), keys.ids.amax((0, 1)).tolist()
    key_codes, query_codes = keys.ids[..., 0] - low[0], queries.ids[..., 0] - low[0]
    shifts, unit = [0], high[0] - low[0] + len(steps)
    for level in range(1, len(low)):
        base = high[level] - low[level] + len(steps)
        if unit * base >= _LAST or len(shifts) * len(steps) > most_probes:
            break
        key_codes = key_codes + (keys.ids[..., level] - low[level]) * unit
        query_codes = query_codes + (queries.ids[..., level] - low[level]) * unit
        shifts = [shift + step * unit for shift in shifts for step in steps]
        unit *= base

    # Sinks sort first and padding last, so neither turns up in a range.
    key_codes = key_codes.where(keys.index >= sinks, -_LAST)
    if keys.real is not None:
        key_codes = key_codes.where(keys.real, _LAST)
    codes, order = key_codes.expand(batch, -1).sort(stable=True)
    centres = (query_codes[..., None] + codes.new_tensor(shifts)).expand(batch, -1, -1).flatten(1)
    starts = torch.searchsorted(codes, centres + steps.start).view(batch, len(queries), -1)
    counts = torch.searchsorted(codes, centres + steps.stop).view_as(starts) - starts
    if queries.real is not None:
        counts *= queries.real[..., None]
    sink_slots = order[:, :sinks].where(codes[:, :sinks] == -_LAST, -1)
    ranks = torch.arange(max(int(counts.max()), 1), device=codes.device)

    def slots(rows: slice) -> Tensor:
        places = (starts[:, rows, :, None] + ranks).clamp(max=len(keys) - 1)
        near = order.gather(1, places.flatten(1)).view_as(places).where(ranks < counts[:, rows, :, None], -1)
        return torch.cat([sink_slots[:, None].expand(-1, near.shape[1], -1), near.flatten(2)], 2)

    return Candidates(sink_slots.shape[1] + len(shifts) * len(ranks), slots)


class IdTable:
    """Maps each ID to its slots in the cache, so that a step of decoding costs the same at any length."""

    def __init__(self, batch: int, sinks: int) -> None:
        self._sinks = sinks
        self._size = 0
        self._sink_slots: list[list[int]] = [[] for _ in range(batch)]
        self._slots: list[dict[tuple[int, ...], list[int]]] = [defaultdict(list) for _ in range(batch)]

    def search(self, queries: Tokens, keys: Tokens, steps: range) -> Candidates:
        self._add(keys[self._size :])
        moves = list(product(steps, repeat=keys.ids.shape[-1]))
        lists = [
            [*sinks, *(slot for move in moves for slot in table.get(tuple(map(add, own, move)), ()))]
            for sinks, table, row in zip(
                self._sink_slots,
                self._slots,
                queries.ids.expand(len(self._slots), -1, -1).tolist(),
                strict=True,
            )
            for own in row
        ]
        width = max(1, *map(len, lists))
        found = keys.ids.new_tensor([slots + [-1] * (width - len(slots)) for slots in lists])
        return Candidates(width, lambda rows: found.view(len(self._slots), -1, width)[:, rows])

    def _add(self, new: Tokens) -> None:
        index = new.index if new.real is None else new.index.where(new.real, -1)
        for row, (places, ids) in enumerate(zip(index.tolist(), new.ids.tolist(), strict=True)):
            for slot, (place, own) in enumerate(zip(places, ids, strict=True), self._size):
                if place >= self._sinks:
                    self._slots[row][tuple(own)].append(slot)
                elif place >= 0:
                    self._sink_slots[row].append(slot)
        self._size += len(new)
