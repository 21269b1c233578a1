"""Statistics over seeds, as pure functions."""

import math
from collections.abc import Sequence
from statistics import NormalDist, fmean, stdev
from typing import NamedTuple

import numpy as np

_Z = NormalDist().inv_cdf(0.975)


class Interval(NamedTuple):
    """An estimate with its 95% interval. The ends are NaN where the data cannot give one."""

    value: float
    low: float
    high: float


def wilson(successes: int, trials: int) -> Interval:
    """Wilson's interval for a share of seeds."""
    centre = (successes + _Z**2 / 2) / (trials + _Z**2)
    half = _Z * math.sqrt(successes * (trials - successes) / trials + _Z**2 / 4) / (trials + _Z**2)
    return Interval(successes / trials, max(centre - half, 0.0), min(centre + half, 1.0))


def mean_interval(values: Sequence[float]) -> Interval:
    """Student's interval for a mean. With few seeds it keeps its coverage, which a bootstrap does not."""
    from scipy.special import stdtrit  # slow to import

    mean = fmean(values)
    if len(values) < 2:
        return Interval(mean, math.nan, math.nan)
    half = float(stdtrit(len(values) - 1, 0.975)) * stdev(values) / math.sqrt(len(values))
    return Interval(mean, mean - half, mean + half)


def bounded_difference(differences: Sequence[float]) -> Interval:
    """An interval for the mean of paired differences between scores that lie in [0, 1].

    Such scores are often all or nothing, and a few seeds that happen to agree would give Student's
    interval no width. So two made-up pairs are added, one won by each side, as Agresti and Coull do for
    a proportion.
    """
    mean = fmean(differences)
    if len(differences) < 2:
        return Interval(mean, math.nan, math.nan)
    _, low, high = mean_interval([*differences, -1.0, 1.0])
    return Interval(mean, max(min(low, mean), -1.0), min(max(high, mean), 1.0))


def last_passing(lengths: Sequence[int], passed: Sequence[bool]) -> int | None:
    """The largest length up to which every one passes."""
    count = next((place for place, ok in enumerate(passed) if not ok), len(passed))
    return lengths[count - 1] if count else None


def variance_shares(grid: np.ndarray) -> tuple[float, float, float] | None:
    """The shares of a grid's variance due to its rows, its columns and the rest. None if it has none.

    These are two-way random-effects estimates. Plain sums of squares would credit rows and columns with
    much of what is noise.
    """
    rows, columns = grid.shape
    by_row, by_column = grid.mean(1), grid.mean(0)
    rest = ((grid - by_row[:, None] - by_column + grid.mean()) ** 2).sum() / ((rows - 1) * (columns - 1))
    parts = np.array([by_row.var(ddof=1) - rest / columns, by_column.var(ddof=1) - rest / rows, rest]).clip(min=0)
    if not parts.sum() > 1e-20:
        return None
    first, second, third = (parts / parts.sum()).tolist()
    return first, second, third


def rank_correlation(x: Sequence[float], y: Sequence[float]) -> float:
    """Spearman's rank correlation, or NaN if either side is constant."""
    from scipy.stats import spearmanr

    return float(spearmanr(x, y)[0]) if len(set(x)) > 1 and len(set(y)) > 1 else math.nan
