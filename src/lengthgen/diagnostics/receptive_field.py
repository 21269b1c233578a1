"""How far back a prediction really looks (Chi et al., arXiv 2212.10356)."""

from collections.abc import Sequence

import numpy as np
import torch

from lengthgen.attention import Pattern
from lengthgen.evaluation.evaluator import BATCH_TOKENS
from lengthgen.evaluation.predictor import InspectablePredictor
from lengthgen.tasks import Sequences


def gradient_shares(model: InspectablePredictor, sequences: Sequences) -> tuple[np.ndarray, float]:
    """The mean share of the gradient on each token, the most recent first, and on the first token."""
    rng = np.random.default_rng(0)
    width = sequences.tokens.shape[1] - 1
    total = np.zeros(width)
    on_first = []
    step = max(BATCH_TOKENS // width, 1)
    for start in range(0, len(sequences), step):
        batch = sequences[start : start + step]
        for norms, count in zip(model.input_gradient_norms(batch, rng).numpy(), batch.real.sum(1) - 1, strict=True):
            if 0 < norms.sum() < np.inf:
                shares = norms[:count] / norms.sum()  # so that every example weighs the same
                total[:count] += shares[::-1]
                on_first.append(shares[0])
    counted = max(len(on_first), 1)
    return total / counted, float(sum(on_first) / counted)


def theoretical_field(patterns: Sequence[Pattern] | None, tokens: int, convolution_reach: int) -> int:
    """How many recent tokens can reach the last token's output at all, sinks apart.

    Each layer may have a convolution before its attention and one after, which see `convolution_reach` tokens back.
    """
    if patterns is None:
        return tokens
    index = torch.tensor(tokens - 1)
    for pattern in reversed(patterns):
        earliest = pattern.earliest((index - convolution_reach).clamp(min=0))
        if earliest is None:
            return tokens
        index = (earliest - convolution_reach).clamp(min=0)
    return tokens - int(index)
