"""Takes one optimizer step. A batch is a function of the data seed and the step, so resuming needs no loader state."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import cached_property, lru_cache
from threading import Lock
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from lengthgen.config.registry import Choice
from lengthgen.devices import rewinding, seeded
from lengthgen.ids import IdScheme
from lengthgen.model import Decoder
from lengthgen.model.block import Share, share_of_rows
from lengthgen.streams import Stream
from lengthgen.tasks import Batch, DataSource
from lengthgen.training.config import TrainConfig
from lengthgen.training.distributed import DistributedGroup
from lengthgen.training.optimizers import make_optimizer, weight_groups

Part = TypeVar("Part")


class SummedLoss(nn.Module):
    """The loss of a batch, summed over its targets. Only the targets reach the last block and the head."""

    def __init__(self, decoder: Decoder) -> None:
        super().__init__()
        self.decoder = decoder

    def forward(self, batch: Batch, shares: tuple[Share, Share] | None = None) -> Tensor:
        x = self.decoder.embed(batch.tokens, batch.ids)
        x = self.decoder.features(x, batch.ids, batch.real, batch.scored, shares=shares, documents=batch.documents)
        return cross_entropy(self.decoder.head(x).float(), batch.following[batch.scored], reduction="sum")


@dataclass(eq=False, repr=False)
class Trainer:
    """Draws each step's batch, and updates a decoder's weights on it.

    `Trainer.step` computes nothing for padding, which is fastest on a CPU, so its shapes depend on the batch.
    `StaticStep` is the other way to take the same step.
    """

    decoder: Decoder
    task: DataSource
    scheme: IdScheme
    config: TrainConfig
    optimizer_choice: Choice[Any]
    init_seed: int
    data_seed: int
    group: DistributedGroup

    def __post_init__(self) -> None:
        self.device = self.decoder.head.weight.device
        self.prefers_packing = self.device.type in ("cpu", "mps")
        """Whether skipping padding pays on this device. On CUDA, shapes that depend on the batch force a wait."""
        self.earlier_steps = 0
        """The steps of the run that this run starts from, whose examples are not drawn again."""
        self.task_lock = Lock()
        """Held while the task is in use, since another thread may make batches ahead."""
        self._shorter_task = lru_cache(maxsize=1)(self.task.up_to)
        has_bf16 = self.device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
        self.autocast = self.config.precision == "bf16" or (self.config.precision == "auto" and has_bf16)
        dtype = torch.bfloat16 if self.autocast else torch.float32
        groups = weight_groups(self.decoder, self.config.weight_decay)
        with seeded(self.init_seed, self.device):  # for a user's optimizer that draws numbers
            self.optimizer = make_optimizer(self.optimizer_choice, groups, self.config, dtype)

    @cached_property
    def loss(self) -> nn.Module:
        # Made on first use: `StaticStep` wraps the same weights for DDP itself.
        return self.group.wrap(SummedLoss(self.decoder))

    def batch_at(self, step: int) -> Batch:
        task = self._task_at(step)
        count = self.config.batch_size
        step += self.earlier_steps
        # Two streams, so that methods whose IDs are random still see the same examples as the others.
        examples_rng = Stream.TRAINING_EXAMPLES.generator(self.data_seed, self._batch_number(step))
        ids_rng = Stream.TRAINING_IDS.generator(self.data_seed, step)
        if task.packs:
            return task.packed_batch(examples_rng, count).batch(self.scheme, ids_rng, training=True).packed(count)
        if self.config.hard_share:
            sequences = task.mixed_batch(examples_rng, count, self.config.hard_share)
        else:
            sequences = task.training_batch(examples_rng, count)
        return sequences.batch(self.scheme, ids_rng, training=True)

    def _task_at(self, step: int) -> DataSource:
        """The task as far as the curriculum has come."""
        if self.config.curriculum is None:
            return self.task
        train_length = self.task.config.train_length
        length = self.config.curriculum.longest_at(step, self.config.steps, train_length)
        return self.task if length == train_length else self._shorter_task(length)

    def _batch_number(self, step: int) -> int:
        """Which batch a step takes: a fresh one, or under `train.examples` the next of a shuffled pool."""
        if self.config.examples is None:
            return step
        batches = max(self.config.examples // self.config.batch_size, 1)
        epoch, place = divmod(step, batches)
        return int(_epoch_order(self.data_seed, epoch, batches)[place])

    def own_rows(self, batch: Batch) -> Batch:
        """This process's share of a batch."""
        if self.group.world_size == 1:
            return batch
        return batch.rows(slice(self.group.rank, None, self.group.world_size))

    def noise_seed(self, step: int) -> int:
        """The seed of this process's dropout and query noise at one step."""
        return self._step_seed(step) + self.group.rank

    def _step_seed(self, step: int) -> int:
        entropy = np.random.SeedSequence([self.init_seed, self.data_seed, step])
        return int(entropy.generate_state(1)[0])

    def step(self, step: int) -> Tensor:
        """Take the step that follows `step` finished ones, and return this process's share of its mean loss."""
        self.decoder.train()
        self.optimizer.zero_grad()
        with seeded(self.noise_seed(step), self.device):
            loss = self.backward(self.batch_at(step))
        self.update(step)
        return loss

    def backward(self, batch: Batch) -> Tensor:
        """Add the gradient of the mean loss over all targets, however they fall among processes and parts."""
        targets = count_targets(batch)
        own = self.own_rows(batch)
        parts = _split_by_length(own, self.config.accumulate)

        def loss_of(rows: Tensor) -> Tensor:
            part = own if len(parts) == 1 else own.rows(rows)
            if len(parts) == 1 or not self.decoder.config.is_noisy:
                return self.loss(part.to(self.device)) / targets
            shares = (share_of_rows(real_tokens(own), rows), share_of_rows(own.scored, rows))
            with rewinding(self.device):  # each part draws the same noise, that of the whole batch
                return self.loss(part.to(self.device), shares) / targets

        return self.accumulate(self.loss, parts, loss_of)

    def accumulate(self, model: nn.Module, parts: Sequence[Part], loss_of: Callable[[Part], Tensor]) -> Tensor:
        """Run the forward and the backward pass of each part of a batch in turn, and return the sum of the losses."""
        total = torch.zeros((), device=self.device)
        for number, part in enumerate(parts, 1):
            with self.group.syncing(model, number == len(parts)):
                with self._autocasting():
                    loss = loss_of(part)
                (loss.sum() * self.group.world_size).backward()  # DDP averages the gradients, and the sum is wanted
            total = total + loss.detach()
        return total

    def _autocasting(self) -> AbstractContextManager[object]:
        if not torch.amp.is_autocast_available(self.device.type):
            return nullcontext()
        return torch.autocast(self.device.type, torch.bfloat16, enabled=self.autocast)

    def update(self, step: int) -> None:
        """Clip the gradient, and move the weights by it."""
        if self.config.clip:
            has_foreach = self.device.type in ("cpu", "cuda")
            nn.utils.clip_grad_norm_(self.decoder.parameters(), self.config.clip, foreach=has_foreach)
        with seeded(self._step_seed(step) - 1, self.device):  # alike in all processes, and apart from their noise
            self.optimizer.step(self.config.rate_at(step))


def count_targets(batch: Batch) -> int:
    """The number by which a batch's summed loss is divided."""
    return max(int(batch.scored.sum()), 1)


def real_tokens(batch: Batch) -> Tensor:
    """The batch's mask of real tokens, even if it has no padding."""
    return torch.ones_like(batch.scored) if batch.real is None else batch.real


@lru_cache(maxsize=1)
def _epoch_order(data_seed: int, epoch: int, batches: int) -> np.ndarray:
    return Stream.EPOCH_ORDER.generator(data_seed, epoch).permutation(batches)


def _split_by_length(batch: Batch, parts: int) -> tuple[Tensor, ...]:
    """Split a batch's rows into parts whose examples are of like length, which leaves little padding."""
    order = torch.arange(len(batch)) if batch.real is None else batch.real.sum(1).argsort(stable=True)
    return order.tensor_split(min(parts, len(batch)))
