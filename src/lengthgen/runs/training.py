"""Trains a stored run."""

from collections.abc import Callable
from dataclasses import replace
from threading import Event

from lengthgen.devices import name_of
from lengthgen.runs.stored import StoredMethod
from lengthgen.training.checkpoints import TrainingHistory
from lengthgen.training.distributed import DistributedGroup
from lengthgen.training.loop import TrainingLoop


def train_run(
    stored: StoredMethod,
    device: str,
    group: DistributedGroup,
    *,
    notice: Callable[[str], None],
    show: Callable[[TrainingHistory], None],
    stop: Event,
) -> None:
    """Train from the run's last checkpoint to its final weights. `show` receives the progress."""
    trainer = stored.method.training.trainer(
        stored.task, stored.config.init_seed, stored.config.data_seed, device, group
    )
    loop = TrainingLoop(trainer, stored.run, notice)
    if group.is_main:
        used = name_of(trainer.device) + f" × {group.world_size}" * (group.world_size > 1)
        stored.run.write_config(replace(stored.config, device=used))
    loop.run(show, stop)
