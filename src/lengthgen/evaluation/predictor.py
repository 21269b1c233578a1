"""The small interface through which evaluation sees a model, and greedy decoding through a decoder's cache."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from lengthgen.attention import Observer, Pattern
from lengthgen.attention.precision import to_float64
from lengthgen.errors import InputError
from lengthgen.ids import IdScheme
from lengthgen.model import Decoder
from lengthgen.tasks import Batch, Sequences, Task, join_tokens

_PIECE = 1 << 16
"""A row with more tokens than this goes through the cache in pieces."""
_MOST_PIECES = 24
_MOST_LOGITS = 1 << 24
Progress = Callable[[int, int], None]
"""Is called with the tokens written so far, and the most that will be written."""
_EOS = 0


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
        for part in _pieces(width):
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
    direction = to_float64(logits.detach()).softmax(-1)
    at_truth = (torch.arange(len(logits)), truth.to(direction.device))
    # The true token's entry is p - 1. Summing the other entries gives that without cancellation.
    direction[at_truth] = 0
    direction[at_truth] = -direction.sum(-1)
    direction /= direction.abs().amax(-1, keepdim=True).clamp(min=1e-300)
    (gradient,) = torch.autograd.grad(logits, inputs, direction.to(logits.dtype).to(logits.device))
    return to_float64(gradient).norm(dim=-1).cpu()


def _pieces(width: int) -> list[slice]:
    """Cut a row of tokens into the pieces that go through the cache one after another."""
    step = max(_PIECE, math.ceil(width / _MOST_PIECES))
    return [slice(start, min(start + step, width)) for start in range(0, width, step)]


def decode(predictor: DecoderPredictor, frame: Sequences, progress: Progress | None = None) -> np.ndarray:
    """Decode the response to the prompt of a one-row `frame`, with EOS if the model writes it in time.

    The frame's response gives only the IDs and the cap on the length; the model never sees its scored tokens.
    Tokens that are not scored are given to the model in their places, and are left out of the result.
    """
    return decode_alike(predictor.decoder, predictor.batch(frame, np.random.default_rng(0)), progress)[0]


def decode_each(predictor: DecoderPredictor, frames: Sequences, rng: np.random.Generator) -> list[np.ndarray]:
    """Decode the response of every row. Rows with equally long prompts and responses are decoded together."""
    batch = predictor.batch(frames, rng)
    responses: dict[int, np.ndarray] = {}
    shapes = np.stack([frames.target.argmax(1), frames.real.sum(1)], 1)
    for shape in np.unique(shapes, axis=0):
        rows = np.flatnonzero((shapes == shape).all(1)).tolist()
        decoded = decode_alike(predictor.decoder, batch.rows(torch.tensor(rows)))
        responses.update(zip(rows, decoded, strict=True))
    return [responses[row] for row in range(len(frames))]


def _likeliest(logits: Tensor) -> Tensor:
    return logits.argmax(-1)


@torch.inference_mode()
def decode_alike(
    decoder: Decoder,
    batch: Batch,
    progress: Progress | None = None,
    choose: Callable[[Tensor], Tensor] = _likeliest,
    end: int | None = _EOS,
) -> list[np.ndarray]:
    """Decode rows whose responses all start at one place and stop at another, or earlier at the token `end`."""
    start = int(batch.scored[0].int().argmax()) + 1
    width = batch.tokens.shape[1]
    caches = decoder.new_caches(width)
    last = (torch.arange(start, device=batch.tokens.device) == start - 1).expand(len(batch), -1)
    for part in _pieces(start):
        ids = batch.ids[:, part]
        features = decoder.features(decoder.embed(batch.tokens[:, part], ids), ids, None, last[:, part], caches)
    responses: list[list[int]] = [[] for _ in range(len(batch))]
    for place in range(start, width + 1):
        scored = batch.scored[:, place - 1 : place]
        tokens = choose(decoder.head(features))[:, None].where(scored, batch.following[:, place - 1 : place])
        for response, (token,), (is_scored,) in zip(responses, tokens.tolist(), scored.tolist(), strict=True):
            # The last token is the frame's EOS, which belongs to a response even if it is not scored.
            if (is_scored or place == width) and response[-1:] != [end]:
                response.append(token)
        if place == width or all(response[-1] == end for response in responses):
            break
        ids = batch.ids[:, place : place + 1]
        features = decoder.features(decoder.embed(tokens, ids), ids, None, None, caches)
        if progress is not None and (place + 1 - start) % 1000 == 0:
            progress(place + 1 - start, width + 1 - start)
    return [np.array(response) for response in responses]


def read_answer(task: Task, response: np.ndarray) -> str:
    """Write a response as a person would. A response without EOS is given as it is, with an ellipsis."""
    if response[-1] != _EOS:
        return join_tokens(task, response) + "…"
    answer = task.answer(join_tokens(task, response[:-1]))
    if answer is None:  # then any two answers would agree
        raise InputError(f"{type(task).__name__}.answer must return the answer, and returned None")
    return answer


class Attempt(NamedTuple):
    """A model's answer to a typed problem."""

    answer: str
    remark: str = ""
    """A sentence on why it is wrong or may be."""


class Solver(NamedTuple):
    """Decodes a model's response to a typed problem."""

    model: DecoderPredictor
    require_room: Callable[[int], None]
    """Refuses an input of this many tokens if it cannot fit in memory."""
    progress: Progress | None

    def respond(self, frame: Sequences) -> np.ndarray:
        self.require_room(frame.tokens.shape[1])
        return decode(self.model, frame, self.progress)
