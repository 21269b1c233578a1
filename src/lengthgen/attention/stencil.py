"""A list of ID offsets, which a pattern shows and an encoding tells apart."""

from collections.abc import Sequence
from functools import reduce
from itertools import chain, combinations
from operator import and_
from typing import Annotated, Any, Final, Literal

import torch
from pydantic import AfterValidator, BeforeValidator, Field
from torch import Tensor

from lengthgen.config.spec import as_list
from lengthgen.errors import InputError, shorten

ANY: Final = "any"
Offset = Sequence[int | Literal["any"]]
"""A key's ID less the query's, on each level."""
_FARTHEST = 10**9


def _read_offsets(value: Any) -> Any:
    if not isinstance(value, list | tuple):
        raise InputError(f'expected a list of offsets, such as [[0, 0], [-1, "any"]], not {shorten(repr(value))}')
    offsets = [list(offset) if isinstance(offset, tuple) else as_list(offset) for offset in value]
    for step in chain.from_iterable(offsets):
        if step != ANY and not (type(step) is int and abs(step) <= _FARTHEST):
            raise InputError(
                f'each level takes "any" or a whole number up to ±{_FARTHEST:,}, not {shorten(repr(step))}'
            )
    return offsets


def _check_offsets(offsets: list[Offset]) -> list[Offset]:
    if len({len(offset) for offset in offsets}) > 1:
        raise InputError("all offsets must have the same number of levels")
    if any(all(step == ANY for step in offset) for offset in offsets):
        raise InputError("each offset needs a number on at least one level")
    for first, second in combinations(offsets, 2):
        if all(a == b or ANY in (a, b) for a, b in zip(first, second, strict=True)):
            raise InputError(f"one key could lie both at {first} and at {second}")
    return offsets


Offsets = Annotated[
    list[list[int | Literal["any"]]],
    Field(min_length=1, max_length=64),
    BeforeValidator(_read_offsets),
    AfterValidator(_check_offsets),
]


def require_levels(offsets: Sequence[Offset], levels: int) -> None:
    if len(offsets[0]) != levels:
        raise InputError(f"these offsets have {len(offsets[0])} levels, and the IDs have {levels}", "offsets")


def _fixed_steps(offset: Offset) -> dict[int, int]:
    """An offset's step on each level where it is not "any"."""
    return {level: step for level, step in enumerate(offset) if not isinstance(step, str)}


def find_offset(offsets: Sequence[Offset], steps: Sequence[Tensor]) -> Tensor:
    """The number of the offset at which each pair lies, or `len(offsets)` for none. `steps` is by level."""
    require_levels(offsets, len(steps))
    matches: dict[tuple[int, int], Tensor] = {}
    found = torch.full_like(steps[0], len(offsets))
    for number, offset in enumerate(offsets):
        fixed = _fixed_steps(offset).items()
        for level, step in fixed:
            if (level, step) not in matches:  # offsets share many steps, and each comparison covers all pairs
                matches[level, step] = steps[level] == step
        found = found.masked_fill(reduce(and_, (matches[key] for key in fixed)), number)
    return found


def by_fixed_levels(offsets: Sequence[Offset]) -> dict[tuple[int, ...], list[tuple[int, ...]]]:
    """Group offsets by the levels on which they have a number, and keep only those numbers."""
    groups: dict[tuple[int, ...], list[tuple[int, ...]]] = {}
    for offset in offsets:
        fixed = _fixed_steps(offset)
        groups.setdefault(tuple(fixed), []).append(tuple(fixed.values()))
    return groups
