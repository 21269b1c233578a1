"""Runs a pretrained model under an extension: for evaluation and diagnostics, and to answer questions."""

import time
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import chain
from typing import Any, NamedTuple
from unittest.mock import patch

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy
from torch.utils.checkpoint import checkpoint

from lengthgen.attention import Observer, Pattern, Tile, Tokens
from lengthgen.attention.pattern import CAUSAL
from lengthgen.errors import OutOfRangeError, describe
from lengthgen.evaluation.predictor import Prediction, gradient_norms, score_in_chunks
from lengthgen.model import products
from lengthgen.pretrained.extension import apply
from lengthgen.pretrained.methods import ExtensionMethod
from lengthgen.pretrained.model_info import own_window, table_rows
from lengthgen.pretrained.override import AttentionOverride
from lengthgen.pretrained.remaps import LocalLayerPattern
from lengthgen.pretrained.self_check import SelfCheck
from lengthgen.tasks import Sequences

_PIECE = 1024
"""The most tokens that are added to a cache at once. Their mask has one cell per token and key."""
_OUR_KERNEL_FROM = 1024
"""On fewer tokens attention is too small a part of a pass to repay loading our kernel."""


class HFPredictor:
    """Runs a Hugging Face model under one extension method, which is in force only during a call.

    Rows are read one at a time, so padding never reaches the model.
    """

    def __init__(self, check: SelfCheck, method: ExtensionMethod) -> None:
        self.check = check
        self.model = check.model
        self.method = method
        self.device = self.model.get_input_embeddings().weight.device
        self.convolution_reach = 0

    @property
    def patterns(self) -> list[Pattern]:
        pattern = self.method.pattern() or CAUSAL
        window = own_window(self.model.config.get_text_config())
        return [pattern if window is None else LocalLayerPattern(pattern, window)] * self.layers

    @property
    def layers(self) -> int:
        return len(self.check.scores)

    @torch.no_grad()
    def predict(self, sequences: Sequences, rng: np.random.Generator) -> Prediction:
        loss = np.zeros(sequences.tokens[:, 1:].shape)
        guess = np.zeros_like(sequences.tokens[:, 1:])
        vocabulary = len(self.model.get_input_embeddings().weight)
        for row, tokens in enumerate(self._rows(sequences)):
            scored = sequences.target[row, 1:].nonzero()[0]
            with self.in_force(len(tokens) - 1), self.accelerated(len(tokens) - 1):
                features = self._last_hidden(input_ids=tokens[None, :-1])[scored]
            losses, guesses = score_in_chunks(self.project, features, tokens[scored + 1], vocabulary)
            loss[row, scored] = losses.numpy()
            guess[row, scored] = guesses.numpy()
        return Prediction(loss, guess)

    @torch.enable_grad()
    def input_gradient_norms(self, sequences: Sequences, rng: np.random.Generator) -> Tensor:
        norms = torch.zeros(sequences.tokens[:, 1:].shape, dtype=torch.float64)
        for row, tokens in enumerate(self._rows(sequences)):
            x = self.model.get_input_embeddings()(tokens[None, :-1]).detach().requires_grad_()
            with self.in_force(x.shape[1]), self.accelerated(x.shape[1]), _checkpointed(self.model):
                logits = self.project(self._last_hidden(inputs_embeds=x)[-1:])
                norms[row, : x.shape[1]] = gradient_norms(logits, tokens[-1:], x)[0]
        return norms

    @torch.no_grad()
    def observe_attention(self, sequences: Sequences, rng: np.random.Generator, observers: Sequence[Observer]) -> None:
        _ = self.check.scores  # refuses a model whose attention cannot be observed
        for tokens in self._rows(sequences):
            with self.in_force(len(tokens) - 1, observers), _faster_products(self.model):
                self._last_hidden(input_ids=tokens[None, :-1])

    def read_stand_in(
        self, tokens: Tensor, places: Tokens, wanted: Tensor, observers: Sequence[Observer] | None = None
    ) -> Tensor:
        """Run one row of tokens at their places in a long input, and return the logits at the `wanted` slots."""
        return self.project(self.stand_in_features(tokens, places, observers)[wanted])

    def stand_in_features(self, tokens: Tensor, places: Tokens, observers: Sequence[Observer] | None = None) -> Tensor:
        """Run one row of tokens at their places in a long input, and return what the output layer would be given."""
        tokens = tokens.to(self.device)[None]
        mask = torch.ones_like(tokens)  # without one, transformers would take each gap for the start of a document
        taken_over: Tokens | None = places
        if not self.check.has_attention_interface:
            taken_over = None
            is_later = places.index[0] > places.index[0, :, None]
            mask = Tile(places, places).log_counts.masked_fill(is_later, -torch.inf).to(self.device, self.model.dtype)
        with self.in_force(int(places.index.max()) + 1, observers, taken_over), _faster_products(self.model):
            return self._last_hidden(input_ids=tokens, position_ids=places.id.to(self.device), attention_mask=mask)

    def _rows(self, sequences: Sequences) -> Iterator[Tensor]:
        for tokens, real in zip(sequences.tokens, sequences.real, strict=True):
            yield torch.from_numpy(tokens[real]).to(self.device)

    @contextmanager
    def in_force(
        self, count: int, observers: Sequence[Observer] | None = None, stand_in: Tokens | None = None
    ) -> Iterator[None]:
        """Apply the method for inputs of up to `count` tokens, or raise `OutOfRangeError` if the model takes fewer."""
        rows = table_rows(self.model)
        if rows is not None and count > rows and self.method.truncation() is None:
            raise OutOfRangeError(f"its learned table has {rows:,} positions")
        if stand_in is None:
            self._takes_our_kernel(count)  # its check must see the model before the method has changed it
        with ExitStack() as undo:
            undo.callback(self._reset_dynamic_rope)
            if getattr(self.model.config, "max_seq_len", count) < count:  # MPT builds its ALiBi only so far
                undo.enter_context(patch.object(self.model.config, "max_seq_len", count))
            override = apply(self.method, self.check, undo)
            if observers is not None or stand_in is not None:
                if override is None:
                    override = AttentionOverride()
                    self.check.connect(override, undo)
                override.observers = None if observers is None else iter(observers)
                override.stand_in = stand_in
            try:
                yield
            except (IndexError, RuntimeError) as error:
                # Only a failure of the model's own code, past its trained length, shows a limit of the model.
                if count <= self.method.trained or "memory" in str(error).lower() or override is not None:
                    raise
                raise OutOfRangeError(f"its code fails on it ({describe(error)[:200]})") from error

    @contextmanager
    def accelerated(self, count: int) -> Iterator[None]:
        """Read `count` tokens with the fastest products and attention that give the same numbers, up to rounding."""
        with _faster_products(self.model), ExitStack() as undo:
            if self._takes_our_kernel(count):
                self.check.connect(AttentionOverride(), undo)
            yield

    def _takes_our_kernel(self, count: int) -> bool:
        """Whether our kernel should replace the model's own, under a method that leaves attention to the model."""
        if self.method.pattern() is not None or self.method.truncation() is not None:
            return False
        in_fp32_on_cpu = self.device.type == "cpu" and self.model.dtype == torch.float32
        return in_fp32_on_cpu and count >= _OUR_KERNEL_FROM and self.check.takes_our_kernel

    def _last_hidden(self, **inputs: Tensor) -> Tensor:
        """Run the model on one row, and return the (tokens, width) features that its output layer would be given."""
        caught = []

        def catch(_: Any, arguments: tuple[Tensor, ...]) -> Tensor:
            caught.append(arguments[0])
            return arguments[0][:, :1]  # the logits of all tokens would not fit in memory

        with self.model.get_output_embeddings().register_forward_pre_hook(catch):
            self.model(**inputs, use_cache=False)
        return caught[0][0]

    def _reset_dynamic_rope(self) -> None:
        """Run one token, since transformers' `dynamic` RoPE remembers its longest input until a short one comes."""
        if "dynamic" in str(getattr(self.model.config.get_text_config(), "rope_parameters", "")):
            self.model(input_ids=self.check.tokens[:, :1], use_cache=False)

    def project(self, features: Tensor, vocabulary: Tensor | None = None) -> Tensor:
        """Turn features into the logits of all tokens, or of those in `vocabulary`.

        That takes a pass on one token, which keeps what the model does after its output layer.
        """
        layer = self.model.get_output_embeddings()
        with layer.register_forward_pre_hook(lambda *_: features[None]), ExitStack() as undo:
            if vocabulary is not None:
                bias = None if layer.bias is None else layer.bias[vocabulary]
                fewer = partial(products.linear, weight=layer.weight[vocabulary], bias=bias)
                undo.enter_context(patch.object(layer, "forward", fewer))
            undo.enter_context(_faster_products(layer))
            return self.model(input_ids=self.check.tokens[:, :1], use_cache=False).logits[0].float()


@contextmanager
def _faster_products(model: torch.nn.Module) -> Iterator[None]:
    """Let the model's linear layers take the faster library inside the block."""
    with ExitStack() as undo:
        if products.onednn_is_faster():
            for layer, weight in _plain_linear_layers(model):
                vars(layer)["forward"] = partial(products.linear, weight=weight, bias=layer.bias)
                undo.callback(vars(layer).pop, "forward")
        yield


def _plain_linear_layers(model: Any) -> Iterator[tuple[Any, Tensor]]:
    """Yield each layer that is a product and no more, with its weights as (outputs, inputs).

    A subclass, quantized weights, or a `forward` that the layer was given, as for offloading, may do more.
    """
    from transformers.pytorch_utils import Conv1D

    for layer in model.modules():
        is_plain = type(layer) in (torch.nn.Linear, Conv1D) and "forward" not in vars(layer)
        if is_plain and type(layer.weight) is torch.nn.Parameter:
            yield layer, layer.weight.T if type(layer) is Conv1D else layer.weight


@contextmanager
def _checkpointed(model: torch.nn.Module) -> Iterator[None]:
    """Keep only each layer's input for the backward pass. Transformers' own switch works only in training mode."""
    from transformers import GradientCheckpointingLayer

    with ExitStack() as undo:
        for layer in model.modules():
            if isinstance(layer, GradientCheckpointingLayer):
                forward = partial(checkpoint, layer.forward, use_reentrant=False)
                undo.enter_context(patch.object(layer, "forward", forward))
        yield


class Request(NamedTuple):
    """The tokens that follow the context, and when to stop decoding."""

    ending: list[int]
    budget: int
    is_done: Callable[[list[int]], bool]
    draft: Sequence[int] = ()
    """A likely start of the output. It changes no output, and saves a step for each token that is right."""


class Replies(NamedTuple):
    """The tokens that greedy decoding wrote for each request, and what that took."""

    outputs: list[list[int]]
    step_seconds: list[float]
    cache_bytes: int


class _CachedContext(NamedTuple):
    method: ExtensionMethod
    tokens: list[int]
    cache: Any


class ContextReader:
    """Decodes each answer from a copy of the context's cache. The cache can be kept for a longer context."""

    def __init__(self, check: SelfCheck, ends: Sequence[int]) -> None:
        self.check = check
        self.ends = set(ends)
        self._kept: _CachedContext | None = None

    @torch.no_grad()
    def ask(
        self, method: ExtensionMethod, context: list[int], requests: list[Request], keep: bool, timed_steps: int = 0
    ) -> Replies:
        """If the answers take fewer than `timed_steps`, further steps are timed, as far as the requests have room."""
        kept = self._kept
        self._kept = None  # a failure would leave its cache half extended
        if kept is not None and (kept.method is not method or kept.tokens != context[: len(kept.tokens)]):
            kept = None
        longest = len(context) + max(len(request.ending) + request.budget for request in requests)
        shares_cache = self.check.can_extend_cache and bool(context)
        predictor = HFPredictor(self.check, method)
        with predictor.in_force(longest):
            cache = None
            if shares_cache:
                with predictor.accelerated(len(context)):  # not the decoding, whose speed is reported as the model's
                    cache = self._read(context, kept)
            replies = [self._decode(context, cache, request, self.ends) for request in requests]
            outputs, by_request, sizes = zip(*replies, strict=True)
            seconds = list(chain(*by_request))
            if len(seconds) < timed_steps:
                steps = min(timed_steps - len(seconds) + 1, longest - len(context))  # a first step is never timed
                endless = Request(requests[0].ending[:1], steps, lambda _: False)
                seconds += self._decode(context, cache, endless, ends=())[1]
        if keep and shares_cache:
            self._kept = _CachedContext(method, context, cache)
        return Replies(list(outputs), seconds, max(sizes))

    @torch.no_grad()
    def loss_at_end(self, method: ExtensionMethod, context: list[int], targets: int) -> float:
        """The mean loss on a context's last tokens. Its cache is kept for the questions that follow."""
        self._kept = None
        predictor = HFPredictor(self.check, method)
        with predictor.in_force(len(context)), predictor.accelerated(len(context)):
            logits, cache = self.check.steps(context, None, targets + 1)
        if self.check.can_extend_cache:
            self._kept = _CachedContext(method, context, cache)
        return float(cross_entropy(logits[:-1], torch.tensor(context[-targets:], device=logits.device)))

    def _read(self, context: list[int], kept: _CachedContext | None) -> Any:
        """Return the cache of the context. Only the tokens that `kept` lacks are read."""
        if kept is None:
            return self.check.step(context, None)[1]
        for start in range(len(kept.tokens), len(context), _PIECE):
            self.check.step(context[start : start + _PIECE], kept.cache)
        return kept.cache

    def _decode(
        self, context: list[int], cache: Any, request: Request, ends: Collection[int]
    ) -> tuple[list[int], list[float], int]:
        """Return the output, the seconds of each step after the prompt's, and the bytes of the final cache."""
        from lengthgen.pretrained.bridge import branch_cache  # it imports transformers

        known = [] if cache is None or not request.draft else self._check_draft(branch_cache(cache), request)
        cache = branch_cache(cache)
        prompt = context + request.ending
        cached = len(context)
        output: list[int] = []
        seconds = []
        while len(output) < request.budget and not request.is_done(output):
            if known:
                token = known.pop(0)
            else:
                started = time.perf_counter()
                tokens = prompt + output
                logits, cache = self.check.step(tokens if cache is None else tokens[cached:], cache)
                cached = len(tokens)
                token = int(logits.argmax())
                seconds.append(time.perf_counter() - started)
            if token in ends:
                break
            output.append(token)
        return output, seconds[1:], _bytes_of(cache)

    def _check_draft(self, cache: Any, request: Request) -> list[int]:
        """Find greedy decoding's tokens in one pass, up to and including the first that is not the draft's."""
        draft = list(request.draft[: request.budget - 1])
        logits, _ = self.check.steps(request.ending + draft, cache, len(draft) + 1)
        greedy = logits.argmax(-1).tolist()
        agreed = next((place for place, token in enumerate(draft) if token != greedy[place]), len(draft))
        return greedy[: agreed + 1]


def _bytes_of(cache: Any) -> int:
    parts = (part for layer in getattr(cache, "layers", ()) for part in vars(layer).values())
    return sum(part.nbytes for part in parts if isinstance(part, Tensor))
