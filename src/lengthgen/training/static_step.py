"""The training step with static shapes, for a GPU, for `train.compile` and for `train.stack`.

The step never reads a value back from the device. All that depends on a batch's values is worked out on the host, and
another thread makes the next batch while the current batch is in use.
"""

import math
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from itertools import pairwise

import torch
from torch import Tensor
from torch.nn.functional import pad

from lengthgen.attention import AttentionPlan
from lengthgen.attention.precision import without_waiting
from lengthgen.devices import seeded, send
from lengthgen.errors import InputError, describe, shorten
from lengthgen.model.block import Noise, draw_noise, share_of_rows
from lengthgen.model.stack import IGNORED, DecoderStack
from lengthgen.tasks import Batch
from lengthgen.training.step import Trainer, count_targets, real_tokens

_MOST_GRAPHS = 256
"""A process may train many methods and stacks in turn, and by default the compiler gives up after 8."""
_GROWTH = 64
"""A batch that is wider than its task foresaw is padded to a multiple of this, so that few shapes occur."""

_Batches = tuple[list[Batch], Tensor]
"""This process's rows of each run's batch, and the number of targets in each whole batch."""


class StackFailed(Exception):
    """Raised from the error that has ended a step of several runs, before any of their weights moved."""


class StaticStep:
    """Takes one step for each of some trainers that differ only in their seeds, in one pass for all."""

    def __init__(self, trainers: Sequence[Trainer]) -> None:
        self.trainers = list(trainers)
        self.first = first = trainers[0]
        self.device = first.device
        self.stack = DecoderStack([trainer.decoder for trainer in trainers])
        if first.config.compile:
            self.stack.compile(dynamic=False, fullgraph=self.stack.is_traceable)
        self.model = first.group.wrap(self.stack)
        self._width = first.task.footprint(None).tokens
        self._may_pad = first.task.pads() or first.config.curriculum is not None
        self._batch_thread = ThreadPoolExecutor(1)
        self._ahead: dict[tuple[int, ...], Future[_Batches]] = {}

    def __call__(self, steps: Sequence[int]) -> list[Tensor]:
        """Take the step that follows each trainer's number of finished steps, and return each trainer's loss."""
        self.stack.train()
        for trainer in self.trainers:
            trainer.optimizer.zero_grad()
        seeds = [trainer.noise_seed(step) for trainer, step in zip(self.trainers, steps, strict=True)]
        try:
            with seeded(seeds[0], self.device), without_waiting():  # seeded for a user's encoding that draws numbers
                batches, targets = self._take_batches(tuple(steps))
                losses = self._backward(batches, send(targets, self.device), seeds)
        except Exception as error:
            if len(self.trainers) == 1:
                raise
            raise StackFailed(shorten(describe(error), 200)) from error
        for trainer, step in zip(self.trainers, steps, strict=True):
            trainer.update(step)
        return list(losses.unbind())

    def close(self) -> None:
        self._batch_thread.shutdown(cancel_futures=True)

    def _take_batches(self, steps: tuple[int, ...]) -> _Batches:
        """Return these steps' batches, and start making the next batches."""
        current = self._ahead.get(steps) or self._batch_thread.submit(self._make_batches, steps)
        following = tuple(step + 1 for step in steps)
        self._ahead = {following: self._batch_thread.submit(self._make_batches, following)}
        return current.result()

    def _make_batches(self, steps: tuple[int, ...]) -> _Batches:
        """Make each trainer's batch for its step, all of one shape."""
        batches = []
        targets = []
        for trainer, step in zip(self.trainers, steps, strict=True):
            with trainer.task_lock:
                whole = trainer.batch_at(step)
            batches.append(trainer.own_rows(whole))
            targets.append(float(count_targets(whole)))
        widest = max(batch.tokens.shape[1] for batch in batches)
        if widest > self._width:
            batches = [_padded(batch, math.ceil(widest / _GROWTH) * _GROWTH, True) for batch in batches]
        else:
            batches = [_padded(batch, self._width, self._may_pad) for batch in batches]
        return batches, torch.tensor(targets)

    def _backward(self, batches: list[Batch], targets: Tensor, seeds: list[int]) -> Tensor:
        """Add each run's gradient of its mean loss, and return this process's share of those losses."""
        plans: list[list[AttentionPlan]] = []

        def losses_of(rows: slice) -> Tensor:
            nonlocal plans  # a compiled backward pass needs them, and its graph does not keep them alive
            joined = _join_rows(batches, rows)
            plans = self._plans(joined)
            following = joined.following.where(joined.scored, IGNORED)
            inputs = [send(x, self.device) for x in (joined.tokens, joined.ids, following)]
            return self._forward(*inputs, plans, self._noise(batches, rows, seeds)) / targets

        count = len(batches[0])
        parts = min(self.first.config.accumulate, count)
        edges = [count * part // parts for part in range(parts + 1)]
        return self.first.accumulate(self.model, [slice(*ends) for ends in pairwise(edges)], losses_of)

    def _forward(self, *inputs: object) -> Tensor:
        if not self.first.config.compile:
            return self.model(*inputs)
        try:
            with torch._dynamo.config.patch(recompile_limit=_MOST_GRAPHS):
                return self.model(*inputs)
        except torch._dynamo.exc.TorchDynamoException as error:
            raise InputError(f"torch.compile has failed: {shorten(describe(error), 400)}", "train.compile") from error

    def _plans(self, joined: Batch) -> list[list[AttentionPlan]]:
        """Make the plans of all layers for each run, or just once if the runs share their attention."""
        count = 1 if self.stack.shares_attention else len(self.trainers)
        size = (len(joined) // count, joined.tokens.shape[1])
        plans = []
        for run in range(count):
            ids, real, documents = (_chunk(x, run, count) for x in (joined.ids, joined.real, joined.documents))
            positions = {"ids": ids, "padding": real, "documents": documents}
            plans.append(self.first.decoder.plans(size, self.device, **positions, static=True))
        return plans

    def _noise(self, batches: list[Batch], rows: slice, seeds: list[int]) -> list[Noise]:
        """Draw each pass's noise for some rows of all runs. Each run gets the numbers that it would get alone."""
        config = self.first.decoder.config
        if not config.is_noisy:
            return [Noise()] * config.passes
        by_run = []
        for batch, seed in zip(batches, seeds, strict=True):
            if self.first.prefers_packing:  # alone, it would draw only for the tokens that `Trainer.step` computes
                usual = share_of_rows(real_tokens(batch), rows, with_padding=True)
                narrowed = share_of_rows(batch.scored, rows, with_padding=True)
            else:
                usual = narrowed = share_of_rows(torch.ones_like(batch.scored), rows, with_padding=True)
            shares = [narrowed if config.narrows_at(turn) else usual for turn in range(config.passes)]
            with seeded(seed, self.device):
                by_run.append([draw_noise(config, share, self.device) for share in shares])
        return [_join_noise(of_pass) for of_pass in zip(*by_run, strict=True)]


def _padded(batch: Batch, width: int, always_mask: bool) -> Batch:
    """Pad a batch to a width. With `always_mask`, it gets a mask even if no token is padding."""
    extra = width - batch.tokens.shape[1]
    if not extra and not always_mask:
        return batch
    batch = replace(batch, real=real_tokens(batch), ids=batch.ids.expand(len(batch), -1, -1))
    return batch.map(lambda x: pad(x, (0, 0) * (x.ndim - 2) + (0, extra)))


def _join_rows(batches: list[Batch], rows: slice) -> Batch:
    """Put some rows of each run's batch one below another. A row of IDs that serves all rows stays a single row."""
    first = batches[0]
    names = [name for name, x in vars(first).items() if x is not None]
    if len(first.ids) < len(first) and all(torch.equal(batch.ids, first.ids) for batch in batches):
        names.remove("ids")
    joined = {}
    for name in names:
        tensors = [getattr(batch, name) for batch in batches]
        joined[name] = torch.cat([x.expand(len(first), *x.shape[1:])[rows] for x in tensors])
    return replace(first, **joined)


def _chunk(x: Tensor | None, run: int, runs: int) -> Tensor | None:
    """One run's rows of a joined tensor."""
    return x if x is None or len(x) == 1 else x.chunk(runs)[run]


def _join_noise(of_runs: Sequence[Noise]) -> Noise:
    return Noise(*(None if factors[0] is None else torch.cat(factors) for factors in zip(*of_runs, strict=True)))
