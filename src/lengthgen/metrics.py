"""The metrics that evaluation stores, and how reports and commands show each."""

import math
from dataclasses import dataclass


@dataclass(frozen=True)
class Metric:
    """Says how to show the scores that an evaluator stores under one name."""

    label: str
    bounded: bool
    """It is a share from 0 to 1, and higher is better. Otherwise it has no upper limit, and lower is better."""
    plotted: bool = True
    """It gets a figure as well as a table."""

    @property
    def worst(self) -> float:
        """The score that a diverged run counts as."""
        return 0.0 if self.bounded else math.inf


METRICS = {
    "exact_match": Metric("exact match", bounded=True),
    "exact_match_hard": Metric("exact match, hard cases", bounded=True),
    "answer_match": Metric("final answer right", bounded=True),
    "perplexity": Metric("perplexity, fixed targets", bounded=False),
    "perplexity_chunked": Metric("perplexity, chunked", bounded=False),
    "bits_per_byte": Metric("bits per byte", bounded=False, plotted=False),
}
"""By the name in results.csv, in the order of the report."""
