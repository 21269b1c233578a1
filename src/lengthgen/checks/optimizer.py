"""Checks that a user's optimizer takes steps, and that a run with it can resume."""

from typing import Any

import torch
from torch import Tensor, nn

from lengthgen.checks import Faults, reason_for
from lengthgen.config.registry import Choice
from lengthgen.devices import seeded
from lengthgen.training.config import TrainConfig
from lengthgen.training.optimizers import Updater, make_optimizer

OPTIMIZER_CHECKS = {
    "steps": "It moves every weight, by the gradient alone.",
    "resuming": "After its state is saved and loaded, it goes on bit for bit.",
}
_SHAPES: dict[str, list[tuple[int, ...]]] = {"blocks": [(8, 8), (16, 8)], "head": [(12, 8)], "others": [(12, 8), (8,)]}
_STEPS = 12
_RATE = 0.01


def optimizer_faults(choice: Choice[Any]) -> Faults:
    """Step a few small weights of the kinds that a decoder has, once straight through and once with a break."""
    try:
        start = _weights_after(choice, 0)
        straight = _weights_after(choice, _STEPS)
    except Exception as error:  # a user's class may raise anything
        return {"steps": reason_for(error)}
    if any(map(torch.equal, start, straight)):
        return {"steps": "it leaves a weight as it was, which has a gradient"}
    try:
        resumed = _weights_after(choice, _STEPS, break_at=_STEPS // 2)
    except Exception as error:
        return {"resuming": reason_for(error)}
    if not all(map(torch.equal, straight, resumed)):
        return {"resuming": "it goes on differently. Keep all that it remembers in self.state or self.param_groups"}
    return {}


def _weights_after(choice: Choice[Any], steps: int, break_at: int | None = None) -> list[Tensor]:
    with seeded(0):
        groups = {name: [nn.Parameter(torch.randn(shape)) for shape in shapes] for name, shapes in _SHAPES.items()}
        optimizer = _made(choice, groups)
    weights: list[Tensor] = [weight for group in groups.values() for weight in group]
    for step in range(steps):
        if step == break_at:
            saved = {name: tensor.clone() for name, tensor in optimizer.state().items()}
            with seeded(0):
                optimizer = _made(choice, groups)
            optimizer.restore(saved)
        with seeded(step):
            for weight in weights:
                weight.grad = torch.randn_like(weight)
            optimizer.step(_RATE)
    return weights


def _made(choice: Choice[Any], weights: dict[str, list[nn.Parameter]]) -> Updater:
    groups = [{"name": name, "params": own, "weight_decay": 0.0} for name, own in weights.items()]
    return make_optimizer(choice, groups, TrainConfig(learning_rate=_RATE), torch.float32)
