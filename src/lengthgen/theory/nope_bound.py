"""The best that one layer without positions can do on addition (Cho et al., arXiv 2405.20671).

Such a model sees only the multiset of earlier tokens, so it gives one answer to all problems that share
their digits. At best that is each group's most frequent sum.
"""

from itertools import product

import numpy as np

from lengthgen.errors import InputError

_BITS = 4
"""A multiset of digits is one integer, with this many bits for the count of each."""


def nope_bound(digits: int) -> tuple[int, int]:
    """How many ordered pairs of numbers of this many digits can be answered, and how many there are."""
    if not 2 <= digits <= 5:
        raise InputError(f"the bound is computed for 2 to 5 digits, not {digits}")
    # Problems are grouped by (multiset, sum) one column at a time, from the top, and never listed one by one.
    sums = 2 * 10**digits
    keys = np.zeros(1, np.int64)  # multiset × sums + sum
    counts = np.ones(1, np.int64)
    for place in range(digits - 1, 0, -1):
        steps, ways = _column(place, sums, lowest=int(place == digits - 1))
        keys, counts = _gather((steps[:, None] + keys).ravel(), (ways[:, None] * counts).ravel())

    # The units column. Problems whose sums end in different digits never share a sum, so ten passes do.
    steps, ways = _column(0, sums, lowest=0)
    groups = []
    bests = []
    for last in range(10):
        chosen = steps % sums % 10 == last
        merged, totals = _gather((steps[chosen, None] + keys).ravel(), (ways[chosen, None] * counts).ravel())
        multisets, best = _gather_sorted(merged // sums, totals, np.maximum)
        groups.append(multisets)
        bests.append(best)
    best = _gather(np.concatenate(groups), np.concatenate(bests), np.maximum)[1]
    return int(best.sum()), (9 * 10 ** (digits - 1)) ** 2


def _column(place: int, sums: int, lowest: int) -> tuple[np.ndarray, np.ndarray]:
    """What one column can add to a key, and in how many ways."""
    pairs = product(range(lowest, 10), repeat=2)
    steps = np.array([((1 << _BITS * a) + (1 << _BITS * b)) * sums + (a + b) * 10**place for a, b in pairs])
    return _gather(steps, np.ones_like(steps))


def _gather(keys: np.ndarray, values: np.ndarray, how: np.ufunc = np.add) -> tuple[np.ndarray, np.ndarray]:
    """Combine the values of equal keys, and return the distinct keys in order with their values."""
    order = keys.argsort(kind="stable")  # the keys come as a few sorted runs, which this sort merges
    return _gather_sorted(keys[order], values[order], how)


def _gather_sorted(keys: np.ndarray, values: np.ndarray, how: np.ufunc) -> tuple[np.ndarray, np.ndarray]:
    starts = np.flatnonzero(np.concatenate([[True], keys[1:] != keys[:-1]]))
    return keys[starts], how.reduceat(values, starts)
