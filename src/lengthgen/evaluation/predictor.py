"""The small interface through which evaluation sees a model."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from lengthgen.attention import Observer, Pattern
from lengthgen.attention.precision import exact
from lengthgen.ids import IdScheme
from lengthgen.model import Decoder
from lengthgen.tasks import Batch, Sequences

_PIECE = 1 << 16
"""A row with more tokens than this goes through the cache in pieces."""
_MOST_PIECES = 24
_MOST_LOGITS = 1 << 24


class Prediction(NamedTuple):
    """The loss and the best guess for the token after each input, as (batch, n). Only scored places count."""

    loss: np.ndarray
    guess: np.ndarray


class Predictor(Protocol):
    """A model as evaluation sees it."""

    def predict(self, sequences: Sequences, rng: np.random.Generator) -> Prediction:
        """Predict each scored token under teacher forcing. `rng` serves models whose IDs are random."""


class InspectablePredictor(Predictor, Protocol):
    """A model as diagnostics see it: with its gradients and its attention scores."""

    convolution_reach: int

    @property
    def patterns(self) -> Sequence[Pattern] | None:
        """The pattern of each layer, if nothing else lets a token reach further."""

    @property
    def layers(self) -> int:
        """The number of layers that have attention."""

    def input_gradient_norms(self, sequences: Sequences, rng: np.random.Generator) -> Tensor:
        """The norm of the gradient of each row's last loss at each input embedding, as (batch, n)."""

    def observe_attention(self, sequences: Sequences, rng: np.random.Generator, observers: Sequence[Observer]) -> None:
        """Run once, and show each layer's scores to its observer, tile by tile."""


class DecoderPredictor:
    """Presents a decoder with its ID scheme to evaluation and diagnostics."""

    def __init__(self, decoder: Decoder, scheme: IdScheme) -> None:
        self.decoder = decoder
        self.scheme = scheme
        self.layers = decoder.config.passes
        self.patterns = decoder.bounding_patterns()
        self.convolution_reach = decoder.config.convolution_reach

    def batch(self, sequences: Sequences, rng: np.random.Generator) -> Batch:
        return sequences.batch(self.scheme, rng, training=False).to(self.decoder.head.weight.device)

    @torch.inference_mode()
    def predict(self, sequences: Sequences, rng: np.random.Generator) -> Prediction:
        batch = self.batch(sequences, rng)
        loss = torch.zeros(batch.tokens.shape)
        guess = torch.zeros(batch.tokens.shape, dtype=torch.int64)
        width = batch.tokens.shape[1]
        # Through the cache, only keys and values are ever held for a whole long input.
        caches = self.decoder.new_caches(width) if width > _PIECE else None
        for part in pieces(width):
            real = None if batch.real is None else batch.real[:, part]
            ids = batch.ids[:, part]
            scored = batch.scored[:, part]
            features = self.decoder.features(self.decoder.embed(batch.tokens[:, part], ids), ids, real, scored, caches)
            if len(features):
                head = self.decoder.head
                losses, guesses = score_in_chunks(head, features, batch.following[:, part][scored], head.out_features)
                loss[:, part][scored.cpu()] = losses
                guess[:, part][scored.cpu()] = guesses
        return Prediction(loss.numpy(), guess.numpy())

    @torch.enable_grad()
    def input_gradient_norms(self, sequences: Sequences, rng: np.random.Generator) -> Tensor:
        batch = self.batch(sequences, rng)
        x = self.decoder.embed(batch.tokens, batch.ids).detach().requires_grad_()
        ends = torch.from_numpy(sequences.real.sum(1) - 2).to(x.device)
        last = torch.arange(x.shape[1], device=x.device) == ends[:, None]
        with torch.backends.cudnn.flags(enabled=False):  # its recurrent layers have a gradient only in training
            logits = self.decoder.head(self.decoder.features(x, batch.ids, batch.real, last))
            return gradient_norms(logits, batch.following[last], x)

    @torch.inference_mode()
    def observe_attention(self, sequences: Sequences, rng: np.random.Generator, observers: Sequence[Observer]) -> None:
        batch = self.batch(sequences, rng)
        self.decoder.features(self.decoder.embed(batch.tokens, batch.ids), batch.ids, batch.real, observers=observers)


def score_in_chunks(
    project: Callable[[Tensor], Tensor], features: Tensor, truth: Tensor, vocabulary: int
) -> tuple[Tensor, Tensor]:
    """Return the loss and the best guess, on the CPU, for each row of the features that `project` turns into logits.

    Few rows are projected at a time, since all logits at once would dwarf the model under a large vocabulary.
    """
    step = max(_MOST_LOGITS // vocabulary, 1)
    losses = []
    guesses = []
    for some, wanted in zip(features.split(step), truth.split(step), strict=True):
        logits = project(some).float()
        losses.append(cross_entropy(logits, wanted, reduction="none").cpu())
        guesses.append(logits.argmax(-1).cpu())
    return torch.cat(losses), torch.cat(guesses)


def gradient_norms(logits: Tensor, truth: Tensor, inputs: Tensor) -> Tensor:
    """The norms of the loss's gradient at `inputs`, each row up to a factor of its own."""
    # A sure prediction's gradient would vanish in float32, so its direction is taken in float64.
    direction = exact(logits.detach()).softmax(-1)
    at_truth = (torch.arange(len(logits)), truth.to(direction.device))
    # The true token's entry is p - 1. Summing the other entries gives that without cancellation.
    direction[at_truth] = 0
    direction[at_truth] = -direction.sum(-1)
    direction /= direction.abs().amax(-1, keepdim=True).clamp(min=1e-300)
    (gradient,) = torch.autograd.grad(logits, inputs, direction.to(logits.dtype).to(logits.device))
    return exact(gradient).norm(dim=-1).cpu()


def pieces(width: int) -> list[slice]:
    """Cut a row of tokens into the pieces that go through the cache one after another."""
    step = max(_PIECE, math.ceil(width / _MOST_PIECES))
    return [slice(start, min(start + step, width)) for start in range(0, width, step)]
