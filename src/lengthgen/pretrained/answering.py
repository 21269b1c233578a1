"""Asks a model several questions about a context that it reads once."""

import copy
import time
from collections.abc import Callable, Sequence
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lengthgen.pretrained.methods import ExtensionMethod
from lengthgen.pretrained.predictor import HFPredictor
from lengthgen.pretrained.self_check import SelfCheck

_PIECE = 1024
"""The most tokens that are added to a cache at once. Their mask has one cell per token and key."""


class Request(NamedTuple):
    """The tokens that follow the context, and when to stop decoding."""

    ending: list[int]
    budget: int
    is_done: Callable[[list[int]], bool]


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
    def ask(self, method: ExtensionMethod, context: list[int], requests: list[Request], keep: bool) -> Replies:
        kept = self._kept
        self._kept = None  # a failure would leave its cache half extended
        if kept is not None and (kept.method is not method or kept.tokens != context[: len(kept.tokens)]):
            kept = None
        longest = len(context) + max(len(request.ending) + request.budget for request in requests)
        shares_cache = self.check.can_extend_cache and bool(context)
        with HFPredictor(self.check, method).in_force(longest):
            cache = self._read(context, kept) if shares_cache else None
            replies = [self._decode(context, copy.deepcopy(cache), request) for request in requests]
        if keep and shares_cache:
            self._kept = _CachedContext(method, context, cache)
        outputs, seconds, sizes = zip(*replies, strict=True)
        return Replies(list(outputs), list(chain(*seconds)), max(sizes))

    def _read(self, context: list[int], kept: _CachedContext | None) -> Any:
        """Return the cache of the context. Only the tokens that `kept` lacks are read."""
        if kept is None:
            return self.check.step(context, None)[1]
        for start in range(len(kept.tokens), len(context), _PIECE):
            self.check.step(context[start : start + _PIECE], kept.cache)
        return kept.cache

    def _decode(self, context: list[int], cache: Any, request: Request) -> tuple[list[int], list[float], int]:
        """Return the output, the seconds of each step after the prompt's, and the bytes of the final cache."""
        prompt = context + request.ending
        cached = len(context)
        output: list[int] = []
        seconds = []
        while len(output) < request.budget and not request.is_done(output):
            started = time.perf_counter()
            tokens = prompt + output
            logits, cache = self.check.step(tokens if cache is None else tokens[cached:], cache)
            cached = len(tokens)
            token = int(logits.argmax())
            seconds.append(time.perf_counter() - started)
            if token in self.ends:
                break
            output.append(token)
        return output, seconds[1:], _bytes_of(cache)


def _bytes_of(cache: Any) -> int:
    parts = (part for layer in getattr(cache, "layers", ()) for part in vars(layer).values())
    return sum(part.nbytes for part in parts if isinstance(part, Tensor))
