"""The model that learns. It shares with its source all weights but those of its attention."""

import copy
import math
from collections.abc import Iterator
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lengthgen.adaptation.steering import Steering, queries_and_keys
from lengthgen.adaptation.whitening import LayerMoments, Whitening
from lengthgen.errors import require_extra
from lengthgen.pretrained.model_info import UnsupportedError, text_decoder
from lengthgen.pretrained.self_check import SelfCheck

_MOST_WITHOUT_LORA = 2**28
"""Weights of attention. Each takes 24 bytes in training."""
_USUAL_RANK = 32
_ADAPTER = "default"
_STEP = 0.002
_STEERING_STEPS = {"shift": 0.015, "mix": 0.004, "gain": 0.015, "sharpness": 0.008}
"""Lengths of steps in whitened coordinates. Half the square is roughly the nats by which one moves a prediction."""
_TURN = 0.01
"""The share by which a step turns the rows of LoRA's first matrix."""
_BETAS = (0.9, 0.98)
_NORM = 1e-3
"""Every gradient is clipped to this norm, which all exceed. Its size does not matter to Adam."""


class _Trained(NamedTuple):
    """A matrix that equals `start` plus its whitened `change`."""

    weight: Tensor
    start: Tensor | float
    change: Tensor
    whitening: Whitening


def attention_products(model: Any) -> dict[str, nn.Linear]:
    """The linear layers inside the attention of a model's text decoder, by name."""
    attention = [part for part in text_decoder(model).modules() if type(part).__name__.endswith("Attention")]
    inside = {layer for part in attention for layer in part.modules()}
    found = {name: layer for name, layer in model.named_modules() if layer in inside and type(layer) is nn.Linear}
    if not found or getattr(model, "is_quantized", False):
        raise UnsupportedError("its attention has no plain linear layers. Adapt a model first, and quantize it then.")
    return found


def usual_rank(model: Any) -> int:
    """LoRA's rank for a large model, and 0 for one whose matrices are trained whole."""
    weights = sum(layer.weight.numel() for layer in attention_products(model).values())
    return _USUAL_RANK if weights > _MOST_WITHOUT_LORA else 0


class Student:
    """A copy of a model whose attention learns, by Adam in whitened coordinates. A `rank` above 0 asks for LoRA."""

    def __init__(self, source: Any, rank: int) -> None:
        self._originals = attention_products(source)
        self._rank = rank
        own = set() if rank else {layer.weight for layer in self._originals.values()}
        model = copy.deepcopy(source, {id(weight): weight for weight in source.parameters() if weight not in own})
        if rank:
            require_extra("peft", "hf", "LoRA")
            from peft import LoraConfig, inject_adapter_in_model

            inject_adapter_in_model(LoraConfig(r=rank, lora_alpha=rank, target_modules=list(self._originals)), model)
        self.layers: dict[str, Any] = {name: model.get_submodule(name) for name in self._originals}
        if not rank:
            for layer in self.layers.values():
                layer.weight.requires_grad_()
        self.check = SelfCheck(model.eval())
        self._trained: list[_Trained] = []
        self._steerings: dict[str, Steering] = {}

    @property
    def size(self) -> int:
        """The number of weights that learn."""
        return sum(weight.numel() for weight in self.check.model.parameters() if weight.requires_grad)

    def begin(self, moments: dict[str, LayerMoments], seed: int) -> None:
        """Set up the optimizer. The moments of each of `layers` are taken out as they are used, to save memory."""
        marks = queries_and_keys(self.check.model, self.layers, self.check.tokens[:, :1])
        moving = []
        turning = []
        draws = torch.Generator().manual_seed(seed)  # on the CPU, so that every device gets the same
        for (name, layer), marked in zip(self.layers.items(), marks, strict=True):
            own = moments.pop(name)
            whitened = own.whitened()
            if marked.any():
                self._steerings[name] = Steering(own, whitened, marked)
                layer.register_forward_hook(self._steerings[name])
            whitening = Whitening(whitened.gradients, whitened.inputs)
            if not self._rank:
                moving.append(_Trained(layer.weight, self._originals[name].weight, _zeros(layer.weight), whitening))
                continue
            first, second = (half[_ADAPTER].weight for half in (layer.lora_A, layer.lora_B))
            moving.append(_Trained(second, 0.0, _zeros(second), whitening._replace(right=None)))
            rows = nn.init.orthogonal_(torch.empty(first.shape), generator=draws)
            turning.append(_Trained(first, 0.0, rows.to(first.device), whitening._replace(left=None)))
        self._trained = moving + turning
        changes = [each.change for each in moving]
        groups = [_group(changes, _STEP, sum(map(torch.numel, changes)))]
        groups += [_group([each.change], _TURN, each.change.shape[1]) for each in turning]
        self._kinds = [[each.change for each in self._trained]]
        steerings = self._steerings.values()
        for kind, step in _STEERING_STEPS.items():
            changes = [each.changes[kind] for each in steerings]
            groups.append(_group(changes, step, sum(each.heads * each.changes[kind][0].numel() for each in steerings)))
            self._kinds.append(changes)
        self._optimizer = torch.optim.Adam(groups, betas=_BETAS, eps=1e-12, fused=True)
        self._changes = list(chain(*self._kinds))
        self._set_weights()

    def take_gradients(self) -> list[Tensor]:
        """Move the weights' gradients to their changes, and return the gradients of all changes."""
        for each in self._trained:
            if each.weight.grad is not None:
                each.change.grad = each.whitening(each.weight.grad.float()).contiguous()
            each.weight.grad = None
        gradients = []
        for change in self._changes:
            if change.grad is None:
                change.grad = _zeros(change)
            gradients.append(change.grad)
        return gradients

    def step(self, share: float) -> None:
        """Take a step at this share of the peak rate. Each gradient gets the same norm, so that none dominates."""
        norms = [torch.nn.utils.clip_grad_norm_(changes, _NORM) for changes in self._kinds]
        if torch.stack(norms).isfinite().all():
            for group in self._optimizer.param_groups:
                group["lr"] = share * group["peak"]
            self._optimizer.step()
            self._set_weights()
        self._optimizer.zero_grad()

    @torch.no_grad()
    def _set_weights(self) -> None:
        for each in self._trained:
            each.weight.copy_(each.whitening(each.change) + each.start)
            each.weight.grad = None

    def state(self) -> dict[str, Tensor]:
        """All that `restore` needs, after the same `begin`."""
        tensors: dict[str, Tensor] = {}
        for number, change in enumerate(self._changes):
            held = self._optimizer.state[change] | {"change": change.detach()}
            tensors |= {f"{number}/{name}": value for name, value in held.items()}
        return tensors

    @torch.no_grad()
    def restore(self, tensors: dict[str, Tensor]) -> None:
        for key, value in tensors.items():
            number, name = key.split("/")
            change = self._changes[int(number)]
            if name == "change":
                change.copy_(value)
            else:
                self._optimizer.state[change][name] = value.to(change.device)
        self._set_weights()

    @torch.no_grad()
    def differences(self) -> Iterator[tuple[str, Tensor]]:
        """Yield the name of each weight and bias, and what training has added to it."""
        for name, layer in self.layers.items():
            original = self._originals[name]
            weight = layer.weight.float()
            bias: Tensor | None = None if original.bias is None else original.bias.float()
            if self._rank:
                weight = weight + layer.get_delta_weight(_ADAPTER)
            if name in self._steerings:
                weight, bias = self._steerings[name].merged(weight, bias)
            yield f"{name}.weight", (weight - original.weight).cpu()
            if bias is not None:
                yield f"{name}.bias", (bias - original.bias).cpu()


def _group(changes: list[Tensor], step: float, count: int) -> dict[str, Any]:
    """Adam moves every number by about its rate, so `count` of them take a step of this length."""
    return {"params": changes, "peak": step / math.sqrt(count)}


def _zeros(weight: Tensor) -> Tensor:
    return torch.zeros_like(weight, dtype=torch.float32, requires_grad=False)
