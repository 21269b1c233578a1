"""Coordinates for a matrix's change in which every direction moves the model's predictions about equally.

They come from the covariances of a layer's inputs and of its outputs' gradients, as in K-FAC (Martens and Grosse,
arXiv 1503.05671). So one learning rate suits models whose weights and activations have very different sizes.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

import torch
from torch import Tensor, nn

_WIDEST_INPUT_BLOCK = 256
_DAMPING = 0.1
"""Times the median eigenvalue. It bounds the step in directions that the few inputs happened not to use."""


class Whitening(NamedTuple):
    """Two symmetric block-diagonal matrices, each as (blocks, size, size). None stands for the identity."""

    left: Tensor | None
    right: Tensor | None

    def __call__(self, matrix: Tensor) -> Tensor:
        """Multiply on both sides. That turns a change into the weights' coordinates, and a gradient into ours."""
        if self.left is not None:
            matrix = (self.left @ matrix.unflatten(0, (len(self.left), -1))).flatten(0, 1)
        if self.right is not None:
            matrix = torch.einsum("obi,bij->obj", matrix.unflatten(1, (len(self.right), -1)), self.right).flatten(1)
        return matrix


class LayerMoments(NamedTuple):
    """What passes through a linear layer. The first three are block-diagonal, each as (blocks, size, size)."""

    inputs: Tensor
    outputs: Tensor
    gradients: Tensor
    mean_input: Tensor

    def whitened(self) -> "LayerMoments":
        """The inverse roots of the three covariances, and the mean input in the coordinates that they give."""
        inputs, outputs, gradients = (_damped_power(covariance, -0.5) for covariance in self[:3])
        return LayerMoments(inputs, outputs, gradients, Whitening(inputs, None)(self.mean_input))

    def curvature_of_gains(self) -> Tensor:
        """The Fisher information of a factor on each channel of the output, as (heads, size, size)."""
        return _damped_power(self.gradients, 1) * _damped_power(self.outputs, 1)


class Covariances:
    """Means over a known number of backward passes through some linear layers. An output's blocks are its heads."""

    def __init__(self, heads: dict[nn.Module, int], passes: int) -> None:
        """`heads` has each layer, with the size of its heads."""
        self.moments = {layer: _no_moments(layer, head) for layer, head in heads.items()}
        self._passes = passes

    @contextmanager
    def gathering(self) -> Iterator[None]:
        with ExitStack() as hooks:
            for layer in self.moments:
                hooks.enter_context(layer.register_forward_hook(self._watch))
            yield

    def _watch(self, layer: nn.Module, arguments: tuple[Tensor, ...], output: Tensor) -> None:
        moments = self.moments[layer]
        x = arguments[0].detach().flatten(0, -2)
        y = output.detach()

        def add(gradient: Tensor) -> None:
            _add_products(moments.inputs, x, self._passes * len(x))
            _add_products(moments.outputs, y, self._passes * len(x))
            _add_products(moments.gradients, gradient, self._passes)
            moments.mean_input.add_(x.float().mean(0)[:, None] / self._passes)

        if output.requires_grad:
            output.register_hook(add)


def block_size(channels: int, widest: int) -> int:
    return max(size for size in range(1, widest + 1) if channels % size == 0)


def _no_moments(layer: nn.Module, head: int) -> LayerMoments:
    weight = layer.weight
    assert isinstance(weight, Tensor)
    outputs, inputs = weight.shape

    def blocks(channels: int, widest: int) -> Tensor:
        size = block_size(channels, widest)
        return torch.zeros(channels // size, size, size, device=weight.device)

    mean = torch.zeros(inputs, 1, device=weight.device)
    return LayerMoments(blocks(inputs, _WIDEST_INPUT_BLOCK), blocks(outputs, head), blocks(outputs, head), mean)


def _add_products(total: Tensor, rows: Tensor, count: int) -> None:
    blocks = rows.float().reshape(-1, *total.shape[:2]).transpose(0, 1)
    total += blocks.mT @ blocks / count


def _damped_power(covariance: Tensor, power: float) -> Tensor:
    """A layer that no gradient has reached gets 0, and stays as it is."""
    values, vectors = torch.linalg.eigh(covariance.cpu().double())
    values = values.clamp(min=0)
    # With few tokens, or channels that are never used, the median is 0.
    floor = max(_DAMPING * values.median(-1).values.mean(), 1e-6 * values.mean())
    scales = (values + floor).pow(power).nan_to_num(posinf=0)
    return ((vectors * scales[:, None]) @ vectors.mT).to(covariance)
