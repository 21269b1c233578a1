"""Reads the `seeds` of a study, a method or `[tune]`."""

from collections.abc import Sequence
from itertools import product
from typing import Any

from lengthgen.config.options import check_keys
from lengthgen.errors import InputError, shorten, under

MOST_SEEDS = 1000


def read_seeds(value: Any) -> list[tuple[int, int]]:
    """Read `seeds` as pairs of an init seed and a data seed."""
    with under("seeds"):
        if not isinstance(value, dict):
            return [(seed, seed) for seed in _seed_list(value)]
        check_keys(value, ("init", "data"))
        with under("init"):
            inits = _seed_list(value.get("init", 1))
        with under("data"):
            orders = _seed_list(value.get("data", 1))
        if len(inits) * len(orders) > MOST_SEEDS:
            raise InputError(f"the grid has {len(inits) * len(orders):,} pairs; the most is {MOST_SEEDS:,}")
        return list(product(inits, orders))


def require_fresh(own: Sequence[Sequence[int]], tried: Sequence[Sequence[int]]) -> None:
    """Refuse pairs of seeds that share an init seed or a data seed with those that tuning has `tried`."""
    for side in (0, 1):
        if shared := {pair[side] for pair in own} & {pair[side] for pair in tried}:
            raise InputError(
                f"seed {min(shared)} is both a trial's and one of the method's own, whose results must be fresh. "
                "Keep tune.seeds and seeds apart.",
                "seeds",
            )


def _seed_list(value: Any) -> list[int]:
    if type(value) is int:
        if not 1 <= value <= MOST_SEEDS:
            raise InputError(f"a count of seeds must be from 1 to {MOST_SEEDS:,}. For one seed, write [{value}].")
        return list(range(value))
    if not isinstance(value, list) or not all(type(seed) is int and 0 <= seed < 2**32 for seed in value):
        raise InputError(f"expected a count, or a list of whole numbers below 2^32, not {shorten(repr(value))}")
    if not 1 <= len(value) <= MOST_SEEDS or len(set(value)) < len(value):
        raise InputError(f"expected from 1 to {MOST_SEEDS:,} seeds, none of them twice")
    return value
