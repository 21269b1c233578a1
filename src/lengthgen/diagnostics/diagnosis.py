"""All diagnostics of one model at one length. The receptive field is that of Chi et al., arXiv 2212.10356."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from lengthgen.attention import Pattern
from lengthgen.diagnostics.resolution import AttentionStatistics, resolution
from lengthgen.evaluation.evaluator import BATCH_TOKENS
from lengthgen.evaluation.predictor import DecoderPredictor, InspectablePredictor
from lengthgen.store.run_records import AttentionMaps, HeadWeights
from lengthgen.tasks import DataSource, Sequences

_CURVE_POINTS = 120
_MAP_TOKENS = 100
_MAP_HEADS = 16


@dataclass
class Diagnosis:
    """The receptive field and the attention statistics of one model at one length. Distances count tokens."""

    examples: int
    cumulative_gradient: np.ndarray
    """(tokens,): the share of the gradient on the last 1, 2, 3 … tokens."""
    first_token_share: float
    theoretical_field: int
    mean_score: np.ndarray
    """(layers, heads, distances): the mean score before the softmax; NaN where the pattern hides a distance."""
    entropy: np.ndarray
    """(layers, heads, positions): the mean entropy of the attention weights, in nats."""
    skip_first: bool
    layers: tuple[int, ...] = ()
    """The numbers, from 1, of the layers that have attention, if some have none."""

    def field(self, share: float) -> int:
        """The fewest recent tokens that hold over this share of the gradient, or 0 if there is no gradient."""
        if not self.cumulative_gradient[-1]:
            return 0
        return min(int(np.searchsorted(self.cumulative_gradient, share, "right")) + 1, len(self.cumulative_gradient))

    @property
    def receptive_field(self) -> int:
        """The fewest recent tokens that hold over 99% of the gradient."""
        return self.field(0.99)

    @property
    def resolution_by_head(self) -> np.ndarray:
        """The attention resolution of each head, as (layers, heads)."""
        return resolution(self.mean_score)

    @property
    def resolution(self) -> float:
        """The attention resolution, averaged over layers and heads. It is NaN for a model without attention."""
        return float(self.resolution_by_head.mean()) if len(self.mean_score) else math.nan

    def reading(self, train_tokens: int) -> str:
        """Explain the receptive field in a few sentences."""
        field = self.receptive_field
        tokens = len(self.cumulative_gradient)
        if not field:
            return "The gradient is zero or not finite on every example, so the receptive field cannot be told."
        text = f"99% of the gradient lies within {field:,} of {tokens:,} tokens"
        if tokens > train_tokens:
            side = "inside" if field <= train_tokens else "beyond"
            text += f", {side} the training length of {train_tokens:,}"
        text += f"; 90% lies within {self.field(0.9):,} and half within {self.field(0.5):,}."
        if self.first_token_share > 0.01:
            text += f" The first token alone holds {self.first_token_share:.1%}, which stretches the field."
        if self.theoretical_field < tokens:
            text += (
                f" The pattern lets only the last {self.theoretical_field:,} tokens, and any sinks, reach the output."
            )
        return text

    def dump(self, train_tokens: int) -> dict[str, Any]:
        """Return the fields of a `DiagnosisRecord`, with each curve sampled evenly on a log scale."""
        tokens = len(self.cumulative_gradient)
        steps = np.unique(np.geomspace(1, tokens, _CURVE_POINTS).round().astype(int)) - 1
        return {
            "tokens": tokens,
            "examples": self.examples,
            "skip_first": self.skip_first,
            "fields": {str(percent): self.field(percent / 100) for percent in (50, 90, 99)},
            "first_token_share": self.first_token_share,
            "theoretical_field": self.theoretical_field,
            "resolution": self.resolution_by_head.tolist(),
            "reading": self.reading(train_tokens),
            "layers": list(self.layers),
            "steps": steps.tolist(),
            "cumulative_gradient": _rounded(self.cumulative_gradient[steps]),
            "mean_score": _rounded(self.mean_score.mean(1)[:, steps]),
            "entropy": _rounded(self.entropy.mean(1)[:, steps]),
        }


def _rounded(values: np.ndarray) -> Any:
    return np.where(np.isfinite(values), values.round(5), None).tolist()  # type: ignore[call-overload]


def diagnose(
    model: InspectablePredictor, sequences: Sequences, skip_first: bool = False, observed: int | None = None
) -> Diagnosis:
    """Measure a model's receptive field and attention statistics on these examples.

    The statistics come from the first `observed` examples. `skip_first` leaves key 0, often a sink, out of the mean
    scores.
    """
    tokens = sequences.tokens.shape[1] - 1
    shares, on_first = gradient_shares(model, sequences)
    by_layer = [AttentionStatistics(tokens, skip_first and tokens > 1) for _ in range(model.layers)]
    observed = observed or max(BATCH_TOKENS // 2 // tokens, 1)
    model.observe_attention(sequences[:observed], np.random.default_rng(0), by_layer)
    attending = {number: layer for number, layer in enumerate(by_layer, 1) if layer.heads}
    nothing = np.empty((0, 1, tokens))
    return Diagnosis(
        examples=len(sequences),
        cumulative_gradient=shares.cumsum(),
        first_token_share=on_first,
        theoretical_field=theoretical_field(model.patterns, tokens, model.convolution_reach),
        mean_score=np.stack([layer.mean_scores() for layer in attending.values()]) if attending else nothing,
        entropy=np.stack([layer.mean_entropy() for layer in attending.values()]) if attending else nothing,
        skip_first=skip_first,
        layers=tuple(attending) if len(attending) < model.layers else (),
    )


def attention_maps(model: DecoderPredictor, task: DataSource, example: Sequences) -> AttentionMaps | None:
    """The first heads' weights on one example, with its tokens and IDs. None if the example is too long to label."""
    tokens = example.tokens.shape[1] - 1
    if tokens > _MAP_TOKENS:
        return None
    by_layer = [AttentionStatistics(tokens, keep_map=True) for _ in range(model.layers)]
    model.observe_attention(example, np.random.default_rng(0), by_layer)
    heads = []
    for layer, statistics in enumerate(by_layer, 1):
        for head in range(statistics.heads):
            heads.append(HeadWeights(layer, head + 1, statistics.weights()[head].astype(float).round(3).tolist()))
    ids = model.batch(example, np.random.default_rng(0)).ids[0].tolist()
    return AttentionMaps(task.spell(example.tokens[0, :-1]), ids, heads[:_MAP_HEADS]) if heads else None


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
