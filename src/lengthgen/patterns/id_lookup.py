"""Finds keys by ID: by sorting for a whole sequence, and in a growing table while decoding."""

from collections import defaultdict
from itertools import accumulate
from operator import add, mul
from typing import Any

import torch
from torch import Tensor

from lengthgen.attention import Candidates, Tokens

FEW_QUERIES = 16
"""The most queries of a call that look their keys up in the table."""
_LAST = 2**62
"""A code above that of any ID."""
_Ids = tuple[int, ...]
OffsetGroups = dict[_Ids, list[_Ids]]
"""For each set of levels, the offsets on those levels at which keys are wanted, whatever their other levels."""


def search_sorted(queries: Tokens, keys: Tokens, groups: OffsetGroups, sinks: int, span: int = 1) -> Candidates | None:
    """Find for each query the sinks, and the keys at some offsets. None if the IDs lie too far apart to be coded.

    Each group of offsets reads its levels as the digits of one code, and has a range of codes to itself. Neighbours on
    a group's first level then have consecutive codes, so one probe finds an offset and the next `span` - 1 above it.
    """
    low = keys.ids.amin((0, 1)).tolist()
    high = keys.ids.amax((0, 1)).tolist()
    key_codes = []
    probes = []
    start = 0
    for levels, moves in groups.items():
        # With a margin on both sides of each digit, no move carries into the next digit.
        margins = [max(map(abs, steps)) for steps in zip(*moves, strict=True)]
        margins[0] += span - 1
        bases = [high[level] - low[level] + 2 * margin + 1 for level, margin in zip(levels, margins, strict=True)]
        *units, size = accumulate(bases, mul, initial=1)
        if start + size >= _LAST:
            return None
        of_keys: Any = start + sum(map(mul, margins, units))
        of_queries = of_keys
        for level, unit in zip(levels, units, strict=True):
            of_keys = (keys.ids[..., level] - low[level]) * unit + of_keys
            of_queries = (queries.ids[..., level] - low[level]) * unit + of_queries
        key_codes.append(of_keys)
        probes.append(of_queries[..., None] + of_keys.new_tensor([sum(map(mul, move, units)) for move in moves]))
        start += size
    return _in_ranges(queries, keys, key_codes, torch.cat(probes, -1), span, sinks)


def drop_if_wide(found: Candidates | None, keys: Tokens) -> Candidates | None:
    """Drop candidates that take in much of the input, where gathering copies far more than masking wastes."""
    if found is None or found.width > max(len(keys) // 16, 32):
        return None
    return found


def _in_ranges(
    queries: Tokens, keys: Tokens, key_codes: list[Tensor], lowest: Tensor, span: int, sinks: int
) -> Candidates:
    """List the sinks, and the keys that have a code in one of each query's ranges, which start at `lowest`."""
    batch = max(len(keys.ids), len(keys.index))
    # Sinks sort first, once each, and padding last, so neither turns up in a range.
    key_codes = [codes.where(keys.index >= sinks, _LAST if n else -_LAST) for n, codes in enumerate(key_codes)]
    if keys.real is not None:
        key_codes = [codes.where(keys.real, _LAST) for codes in key_codes]
    codes, order = torch.cat(key_codes, 1).expand(batch, -1).sort(stable=True)
    order = order % len(keys)
    lowest = lowest.expand(batch, -1, -1).flatten(1).contiguous()
    starts = torch.searchsorted(codes, lowest).view(batch, len(queries), -1)
    counts = torch.searchsorted(codes, lowest + span).view_as(starts) - starts
    if queries.real is not None:
        counts *= queries.real[..., None]
    sink_slots = order[:, :sinks].where(codes[:, :sinks] == -_LAST, -1)
    ranks = torch.arange(max(int(counts.max()), 1), device=codes.device)

    def slots(rows: slice) -> Tensor:
        places = (starts[:, rows, :, None] + ranks).clamp(max=codes.shape[1] - 1)
        near = order.gather(1, places.flatten(1)).view_as(places).where(ranks < counts[:, rows, :, None], -1)
        return torch.cat([sink_slots[:, None].expand(-1, near.shape[1], -1), near.flatten(2)], 2)

    return Candidates(sink_slots.shape[1] + starts.shape[2] * len(ranks), slots)


class IdTable:
    """Maps each ID to its slots in the cache, so that a step of decoding costs the same at any length."""

    def __init__(self, batch: int, sinks: int, groups: OffsetGroups) -> None:
        self._sinks = sinks
        self._groups = groups
        self._size = 0
        self._sink_slots: list[list[int]] = [[] for _ in range(batch)]
        self._slots: list[dict[_Ids, dict[_Ids, list[int]]]] = [
            {levels: defaultdict(list) for levels in groups} for _ in range(batch)
        ]
        """By row, by the levels of a group, and by the ID on those levels."""

    def search(self, queries: Tokens, keys: Tokens) -> Candidates:
        self._add(keys[self._size :])
        lists = []
        for row, row_ids in enumerate(queries.ids.expand(len(self._slots), -1, -1).tolist()):
            lists += [self._keys_of(row, ids) for ids in row_ids]
        width = max(1, *map(len, lists))
        found = keys.ids.new_tensor([slots + [-1] * (width - len(slots)) for slots in lists])
        return Candidates(width, lambda rows: found.view(len(self._slots), -1, width)[:, rows])

    def _keys_of(self, row: int, ids: list[int]) -> list[int]:
        found = list(self._sink_slots[row])
        for levels, table in self._slots[row].items():
            own = [ids[level] for level in levels]
            for move in self._groups[levels]:
                found += table.get(tuple(map(add, own, move)), ())
        return found

    def _add(self, new: Tokens) -> None:
        index = new.index if new.real is None else new.index.where(new.real, -1)
        for row, (places, row_ids) in enumerate(zip(index.tolist(), new.ids.tolist(), strict=True)):
            for slot, (place, ids) in enumerate(zip(places, row_ids, strict=True), self._size):
                if place >= self._sinks:
                    for levels, table in self._slots[row].items():
                        table[tuple(ids[level] for level in levels)].append(slot)
                elif place >= 0:
                    self._sink_slots[row].append(slot)
        self._size += len(new)
