"""Takes the training steps of one run, or of several seeds as one stack."""

import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from threading import Event

from torch import Tensor

from lengthgen.model.custom import CustomDecoder
from lengthgen.training.loop import TrainingLoop
from lengthgen.training.static_step import StackFailed, StaticStep
from lengthgen.training.step import Trainer

_Failures = dict[TrainingLoop, Exception]


class PackedStep:
    """Gives `Trainer.step` the interface of `StaticStep`."""

    def __init__(self, trainer: Trainer) -> None:
        self.trainer = trainer

    def __call__(self, steps: Sequence[int]) -> list[Tensor]:
        return [self.trainer.step(steps[0])]

    def close(self) -> None:
        pass


def step_for(trainers: Sequence[Trainer]) -> PackedStep | StaticStep:
    """Choose how to step. Shapes are static for a stack, for the compiler, and on a GPU."""
    first = trainers[0]
    packs = first.prefers_packing or isinstance(first.decoder, CustomDecoder)
    if len(trainers) == 1 and not first.config.compile and packs:
        return PackedStep(first)
    return StaticStep(trainers)


def train_together(loops: Sequence[TrainingLoop], stop: Event) -> Iterator[tuple[TrainingLoop, Exception | None]]:
    """Train the runs as one stack, and yield each run as it ends, with the error that ended it early.

    The runs may stand at different steps. When a run ends, for any reason, the others go on without it. If their
    shared step fails, each goes on alone, so that only a run that is itself at fault fails.
    """
    running = list(loops)
    stack_size = len(loops)
    failures: _Failures = {}
    for loop in running:
        with _recording_failure(loop, failures):
            loop.begin()
    while True:
        ended = [loop for loop in running if loop in failures or loop.is_trained]
        for loop in ended:
            running.remove(loop)
            if loop not in failures:
                with _recording_failure(loop, failures):
                    loop.finish()
            loop.close()
            yield loop, failures.pop(loop, None)
        if not running:
            return
        stack = running[:stack_size]
        try:
            failures = _step_until_one_ends(stack, stop)
        except StackFailed as error:
            stack[0].notice(f"its stack has failed, so these {len(stack)} runs go on one at a time: {error}")
            stack_size = 1
        except Exception as error:
            failures = dict.fromkeys(stack, error)


def _step_until_one_ends(loops: list[TrainingLoop], stop: Event) -> _Failures:
    failures: _Failures = {}
    started = time.monotonic()
    with closing(step_for([loop.trainer for loop in loops])) as step:
        while not failures and not any(loop.is_trained for loop in loops):
            losses = step([loop.history.step for loop in loops])
            (ranks_stopping,) = loops[0].group.all_reduce_sum(stop.is_set())  # all ranks must stop at the same step
            now = time.monotonic()
            for loop, loss in zip(loops, losses, strict=True):
                loop.history.seconds += (now - started) / len(loops)
                with _recording_failure(loop, failures):
                    loop.record(loss, ranks_stopping > 0)
            started = now
    return failures


@contextmanager
def _recording_failure(loop: TrainingLoop, failures: _Failures) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        failures[loop] = error
