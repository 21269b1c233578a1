"""The optimizers of `train.optimizer`: AdamW, Muon, or a user's subclass of torch's `Optimizer`."""

import inspect
import json
from collections import defaultdict
from typing import Annotated, Any

import torch
from pydantic import ConfigDict, Field
from torch import Tensor

from lengthgen.config.registry import Choice, Registry
from lengthgen.config.spec import Spec
from lengthgen.errors import InputError, describe, suggest
from lengthgen.model import Decoder
from lengthgen.training.config import TrainConfig

_NEWTON_SCHULZ = (3.4445, -4.775, 2.0315)
"""An odd polynomial that, in five rounds, takes every singular value from 0.002 up to about 1."""
_ROUNDS = 5
_ADAM_SIZE = 0.2
"""The root mean square of a usual step of AdamW, over the rate. Muon's steps get the same, so one rate suits both."""
_SET_IN_TRAIN = {"lr": "train.learning_rate", "weight_decay": "train.weight_decay"}
_LAYOUT = "layout"
_TENSOR = "lengthgen tensor"

WeightGroup = dict[str, Any]


class Updater:
    """Moves a decoder's weights by their gradients, and gives all that it remembers as named tensors."""

    def zero_grad(self) -> None:
        raise NotImplementedError

    def step(self, rate: float) -> None:
        raise NotImplementedError

    def state(self) -> dict[str, Tensor]:
        raise NotImplementedError

    def restore(self, tensors: dict[str, Tensor]) -> None:
        raise NotImplementedError


class AdamW(Updater):
    """Adam with decoupled weight decay, as in the four papers."""

    class Config(Spec):
        pass

    def __init__(self, config: Spec, groups: list[WeightGroup], train: TrainConfig, dtype: torch.dtype) -> None:
        is_complex = any(weight.is_complex() for group in groups for weight in group["params"])
        self._adamw = torch.optim.AdamW(groups, betas=(train.betas[0], train.betas[1]), fused=not is_complex)

    def zero_grad(self) -> None:
        self._adamw.zero_grad()

    def step(self, rate: float) -> None:
        for group in self._adamw.param_groups:
            group["lr"] = rate
        self._adamw.step()

    def state(self) -> dict[str, Tensor]:
        by_weight = self._adamw.state_dict()["state"]
        return {f"{number}/{name}": value for number, own in by_weight.items() for name, value in own.items()}

    def restore(self, tensors: dict[str, Tensor]) -> None:
        by_weight: dict[int, dict[str, Tensor]] = defaultdict(dict)
        for key, value in tensors.items():
            number, _, name = key.partition("/")
            by_weight[int(number)][name] = value
        self._adamw.load_state_dict(self._adamw.state_dict() | {"state": dict(by_weight)})


class Muon(AdamW):
    """Orthogonalized momentum on the blocks' matrices (Jordan et al.), and AdamW on the other weights."""

    class Config(Spec):
        momentum: Annotated[float, Field(ge=0, lt=1)] = 0.95
        """The averaging rate of the matrices' gradients."""

    def __init__(self, config: Config, groups: list[WeightGroup], train: TrainConfig, dtype: torch.dtype) -> None:
        blocks, *others = groups
        super().__init__(config, others, train, dtype)
        self._matrices: list[Tensor] = blocks["params"]
        self._averages = [torch.zeros_like(matrix) for matrix in self._matrices]
        self._momentum = config.momentum
        self._decay = blocks["weight_decay"]
        self._dtype = dtype

    def zero_grad(self) -> None:
        super().zero_grad()
        for matrix in self._matrices:
            matrix.grad = None

    @torch.no_grad()
    def step(self, rate: float) -> None:
        super().step(rate)
        alike = defaultdict(list)  # matrices of one shape share their products
        for matrix, average in zip(self._matrices, self._averages, strict=True):
            if matrix.grad is None:
                continue
            average.lerp_(matrix.grad, 1 - self._momentum)
            ahead = matrix.grad.lerp(average, self._momentum)  # Nesterov's form
            alike[_wide(matrix).shape, matrix.dtype].append((_wide(matrix), _wide(ahead)))
        for ((_, columns), dtype), pairs in alike.items():
            directions = torch.stack([ahead for _, ahead in pairs]).to(dtype if dtype.is_complex else self._dtype)
            for (matrix, _), direction in zip(pairs, orthogonalized(directions), strict=True):
                matrix.mul_(1 - rate * self._decay)
                matrix.add_(direction, alpha=-rate * _ADAM_SIZE * columns**0.5)

    def state(self) -> dict[str, Tensor]:
        return super().state() | {f"muon/{number}": average for number, average in enumerate(self._averages)}

    def restore(self, tensors: dict[str, Tensor]) -> None:
        others = dict(tensors)
        for number, average in enumerate(self._averages):
            average.copy_(others.pop(f"muon/{number}"))
        super().restore(others)


def orthogonalized(matrices: Tensor) -> Tensor:
    """Bring the singular values of each of a batch of wide matrices near 1, and keep the singular vectors."""
    first, third, fifth = _NEWTON_SCHULZ
    x = matrices / torch.linalg.vector_norm(matrices, dim=(1, 2), keepdim=True).clamp(min=1e-7)
    for _ in range(_ROUNDS):
        gram = x @ x.mH
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=third, alpha=fifth), x, beta=first)
    return x


def _wide(matrix: Tensor) -> Tensor:
    return matrix.T if matrix.shape[0] > matrix.shape[1] else matrix


class UsersOptimizer(Updater):
    """A subclass of torch's `Optimizer`. The schedule scales the rate that each of its groups began with."""

    class Config(Spec):
        model_config = ConfigDict(extra="allow")

    def __init__(self, choice: Choice[Any], groups: list[WeightGroup], train: TrainConfig) -> None:
        assert train.learning_rate is not None
        filled = [group for group in groups if group["params"]]
        try:
            self._optimizer = choice.cls(filled, lr=train.learning_rate, **choice.config.model_dump())
        except Exception as error:  # a user's class may raise anything
            raise InputError(f"{choice.kind} could not be made: {describe(error)}", "train.optimizer") from error
        self._shares = [float(group["lr"]) / train.learning_rate for group in self._optimizer.param_groups]

    def zero_grad(self) -> None:
        self._optimizer.zero_grad()

    def step(self, rate: float) -> None:
        for group, share in zip(self._optimizer.param_groups, self._shares, strict=True):
            group["lr"] = share * rate
        self._optimizer.step()

    def state(self) -> dict[str, Tensor]:
        """Its `state_dict` may hold numbers and lists too, so it is written as JSON that names the tensors."""
        tensors: dict[str, Tensor] = {}

        def named(value: object) -> dict[str, str]:
            if not isinstance(value, Tensor):
                raise InputError(f"its state holds a {type(value).__name__}, which cannot be saved")
            name = str(len(tensors))
            tensors[name] = value
            return {_TENSOR: name}

        layout = json.dumps(self._optimizer.state_dict(), default=named)
        return tensors | {_LAYOUT: torch.frombuffer(bytearray(layout, "ascii"), dtype=torch.uint8)}

    def restore(self, tensors: dict[str, Tensor]) -> None:
        def read(table: dict[str, Any]) -> Any:
            if _TENSOR in table:
                return tensors[table[_TENSOR]]
            return {int(key) if key.isdecimal() else key: value for key, value in table.items()}

        self._optimizer.load_state_dict(json.loads(tensors[_LAYOUT].numpy().tobytes(), object_hook=read))


class _OptimizerRegistry(Registry[Any]):
    def read_options(self, cls: Any, options: dict[str, Any]) -> Spec:
        """A user's class takes its options as keywords."""
        if issubclass(cls, Updater):
            return super().read_options(cls, options)
        parameters = list(inspect.signature(cls).parameters.values())[1:]
        names = [parameter.name for parameter in parameters]
        takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters)
        for key in options:
            if key in _SET_IN_TRAIN:
                raise InputError(f"set {_SET_IN_TRAIN[key]} instead", key)
            if key not in names and not takes_any:
                raise InputError(f"unknown key. {suggest(key, names)}", key)
        return UsersOptimizer.Config.read(options)


OPTIMIZERS = _OptimizerRegistry({"adamw": AdamW, "muon": Muon}, user_base=torch.optim.Optimizer)


def make_optimizer(choice: Choice[Any], groups: list[WeightGroup], train: TrainConfig, dtype: torch.dtype) -> Updater:
    """`dtype` is that of the training's matrix products."""
    if choice.plugin is None:
        return choice.build(groups, train, dtype)
    return UsersOptimizer(choice, groups, train)


def weight_groups(decoder: Decoder, decay: float) -> list[WeightGroup]:
    """The blocks' matrices, the head's, and all else. A stored state finds its weights by this order."""
    blocks = [weight for weight in decoder.blocks.parameters() if weight.ndim == 2]
    head = [weight for weight in decoder.head.parameters() if weight.ndim == 2]
    matrices = {*blocks, *head}
    others = [weight for weight in decoder.parameters() if weight not in matrices]
    return [
        {"name": "blocks", "params": blocks, "weight_decay": decay},
        {"name": "head", "params": head, "weight_decay": decay},
        {"name": "others", "params": others, "weight_decay": 0.0},
    ]
