"""Tables that compare runs of the same seeds: two methods at one length, or one language model at two lengths."""

import math
from collections.abc import Callable
from itertools import islice

import numpy as np

from lengthgen import stats
from lengthgen.report.kit.tables import NOTHING, Table, count, number
from lengthgen.report.results import MethodResult
from lengthgen.report.score_tables import lengths_of

TOO_FEW = "too few seeds"
_ALL_PAIRS = 8
"""The most methods that are compared in all pairs. With more, each is compared with the first on its task."""
_UNCORRECTED = "No correction is made for the number of comparisons."
Pairs = list[tuple[float, float]]


def seeds_won(methods: list[MethodResult], baseline: str | None = None) -> Table:
    def cell(pairs: Pairs) -> str:
        won, lost = sum(x > y for x, y in pairs), sum(x < y for x, y in pairs)
        won, lost = (won, lost) if methods[0].bounded else (lost, won)
        if not won + lost:
            return "all tied"
        score = f"{won} of {won + lost}" + f", {len(pairs) - won - lost} tied" * (won + lost < len(pairs))
        if won + lost < stats.FEWEST_SEEDS:
            return f"{score}: {TOO_FEW}"
        _, low, high = stats.exact_share(won, won + lost)
        return f"{score} ({low:.2f}–{high:.2f}): " + ("better" if low > 0.5 else "worse" if high < 0.5 else "unclear")

    note = (
        "The seeds on which the first method scores better, of those that are not tied, with the exact 95% interval of "
        f'that share. It is "better" or "worse" if that excludes a half, which takes {stats.FEWEST_SEEDS} seeds.'
    )
    return _paired("Seeds won", note, methods, baseline, "against", cell)


def differences(methods: list[MethodResult], baseline: str | None = None) -> Table:
    if not methods[0].bounded:
        note = "Geometric mean of the ratio of perplexities between runs with the same seeds, with a 95% t interval."
        return _paired("Paired differences", note, methods, baseline, "÷", _ratio)
    note = "Median difference in points of exact match between runs with the same seeds, with its exact 95% interval."
    return _paired(
        "Paired differences", note, methods, baseline, "−", lambda pairs: _points(pairs, stats.median_interval)
    )


def mean_differences(methods: list[MethodResult], baseline: str | None = None) -> Table:
    note = (
        "Mean difference in points of exact match. Its 95% interval allows for a rare seed that fails outright, which "
        "would move a mean far. So it can include 0 where one method wins on every seed that was run."
    )
    bounded = [method for method in methods if method.bounded]
    return _paired(
        "Mean differences", note, bounded, baseline, "−", lambda pairs: _points(pairs, stats.bounded_difference)
    )


def context_gains(methods: list[MethodResult]) -> Table:
    """Tabulate how each language model's loss on fixed targets changes past its training length."""
    methods = [method for method in methods if not method.bounded]
    lengths = [n for n in lengths_of(methods) if any(n > method.train_length for method in methods)]
    return Table(
        "Change in loss past the training length",
        "Loss on the fixed targets less that at the training length, in thousandths of a nat, as the mean over seeds. "
        "Below 0, the model gains from context that it was not trained on. The 95% interval allows for the seeds and, "
        "where the runs have stored its stretches, for the sample of text.",
        ["method", *map(count, lengths)],
        [[method.name, *(_gain(method, length) for length in lengths)] for method in methods if lengths],
    )


def context_gain(method: MethodResult, length: int) -> stats.Interval | None:
    """The change in a language model's loss from its training length to this one, in nats."""
    pairs = [(run.cell(length), run.cell(method.train_length)) for run in method.counted]
    cells = [(long, short) for long, short in pairs if long and short and method.metric in long.metrics]
    if not pairs or len(cells) < len(pairs):
        return None
    by_seed = [math.log(long.metrics[method.metric] / short.metrics[method.metric]) for long, short in cells]
    if not np.isfinite(by_seed).all():
        return None
    if not all(len(cell.stretches) > 1 for pair in cells for cell in pair):
        return stats.mean_interval(by_seed)
    changes = np.array([np.subtract(long.stretches, short.stretches) for long, short in cells])
    return stats.crossed_interval(by_seed, changes.mean(0).tolist())


def _gain(method: MethodResult, length: int) -> str:
    if length <= method.train_length or (gain := context_gain(method, length)) is None:
        return NOTHING
    return _interval(gain, lambda nats: f"{1000 * nats:+,.1f}" if abs(nats) < 0.1 else f"{1000 * nats:+,.0f}")


def _interval(interval: stats.Interval, write: Callable[[float], str]) -> str:
    value, low, high = interval
    return f"{write(value)} ({TOO_FEW})" if math.isnan(low) else f"{write(value)} ({write(low)} to {write(high)})"


def _points(pairs: Pairs, estimate: Callable[[list[float]], stats.Interval]) -> str:
    found = estimate([x - y for x, y in pairs])
    found = found if len(pairs) >= stats.FEWEST_SEEDS else found._replace(low=math.nan)
    return _interval(found, lambda share: f"{100 * share:+.1f}")


def _ratio(pairs: Pairs) -> str:
    if not np.isfinite(pairs).all():
        return NOTHING
    logs = stats.mean_interval([math.log(x / y) for x, y in pairs])
    return _interval(
        logs, lambda log: f"{math.exp(log):.3f}" if abs(log) < 0.1 else number(math.exp(min(log, 700)), False)
    )


def _pairs(a: MethodResult, b: MethodResult, length: int) -> Pairs:
    others = {(run.init_seed, run.data_seed): b.value(run, length) for run in b.counted}
    pairs = [(a.value(run, length), others.get((run.init_seed, run.data_seed))) for run in a.counted]
    return [(x, y) for x, y in pairs if x is not None and y is not None]


def _couples(methods: list[MethodResult], baseline: str | None) -> list[tuple[MethodResult, MethodResult]]:
    """Each method with the one that it is compared against."""
    if baseline is not None:
        bases = [method for method in methods if baseline in method.names]
        return [(b, a) for a in bases for b in methods if b is not a and a.can_be_paired(b)]
    couples = []
    for place, b in enumerate(methods):
        earlier = (a for a in methods[:place] if a.can_be_paired(b))
        couples += [(b, a) for a in islice(earlier, None if len(methods) <= _ALL_PAIRS else 1)]
    return sorted(couples, key=lambda couple: methods.index(couple[1]))


def _paired(
    title: str, note: str, methods: list[MethodResult], baseline: str | None, sign: str, cell: Callable[[Pairs], str]
) -> Table:
    lengths, rows = lengths_of(methods), []
    for b, a in _couples(methods, baseline):
        found = [_pairs(b, a, length) for length in lengths]
        cells = (cell(pairs) if pairs else NOTHING for pairs in found)
        rows.append([f"{b.name} {sign} {a.name}", str(max(map(len, found))), *cells])
    return Table(title, f"{note} {_UNCORRECTED}", ["methods", "pairs", *map(count, lengths)], rows)
