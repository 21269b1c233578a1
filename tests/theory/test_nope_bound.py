"""The NoPE bound, against brute force and the paper's counts."""

from collections import Counter, defaultdict
from itertools import product

from lengthgen.theory.nope_bound import nope_bound


def test_the_nope_bound():
    groups = defaultdict(Counter)
    for a, b in product(range(10, 100), repeat=2):
        groups[tuple(sorted(f"{a}{b}"))][a + b] += 1
    assert nope_bound(2) == (sum(max(sums.values()) for sums in groups.values()), 8100) == (2668, 8100)
    assert nope_bound(3) == (50_150, 810_000)
    assert nope_bound(4) == (765_139, 81_000_000)
    assert nope_bound(5) == (10_033_314, 8_100_000_000)
