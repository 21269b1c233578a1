"""Small changes to queries and keys, which sharpen a head's search and undo what a new RoPE base does to short inputs.

A head finds a position mostly by the constant part of its queries and keys, and by which channels carry that. It finds
a far token by the channels that turn slowly. So each head gets a shift, a mix of its channels, a gain on each channel,
and a sharpness, which is a gain on all. With few numbers to learn, they take far larger steps than a matrix could.
"""

from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from lengthgen.adaptation.whitening import LayerMoments, Whitening, block_size

_ROUNDING = 1e-3
"""A gradient that is this share of its attention's largest counts as 0."""
_USUAL_HEAD = 64


def head_size(model: Any, layer: str) -> int:
    """The channels of a head, in the attention that has the layer of this name."""
    attention = model.get_submodule(layer.rpartition(".")[0])
    return getattr(attention, "head_dim", None) or getattr(attention, "head_size", _USUAL_HEAD)


def queries_and_keys(model: Any, layers: dict[str, nn.Module], token: Tensor) -> list[Tensor]:
    """For each layer, mark the heads of its output that are queries or keys, in whatever way a family packs them.

    A lone token attends to itself whatever its scores, so these alone get no gradient. Learned sinks give them
    one, and then all heads are marked.
    """
    outputs: dict[nn.Module, Tensor] = {}
    with ExitStack() as hooks:
        for layer in layers.values():
            hooks.enter_context(layer.register_forward_hook(lambda layer, _, output: outputs.setdefault(layer, output)))
        loss = model(input_ids=token, use_cache=False).logits.float().square().mean()
    gradients = torch.autograd.grad(loss, [outputs[layer] for layer in layers.values()], materialize_grads=True)
    sizes = []
    for name, gradient in zip(layers, gradients, strict=True):
        head = block_size(gradient.numel(), head_size(model, name))
        sizes.append(gradient.float().reshape(-1, head).norm(dim=1))
    owners = [name.rpartition(".")[0] for name in layers]
    largest = dict.fromkeys(owners, 0.0)
    for owner, size in zip(owners, sizes, strict=True):
        largest[owner] = max(largest[owner], float(size.max()))
    marks = [size <= _ROUNDING * largest[owner] for owner, size in zip(owners, sizes, strict=True)]
    return marks if torch.cat(marks).any() else [torch.ones_like(mark) for mark in marks]


class Steering:
    """A linear layer's forward hook. It changes the `marked` heads, in a way that the layer's weights can hold."""

    def __init__(self, moments: LayerMoments, whitened: LayerMoments, marked: Tensor) -> None:
        self.heads = int(marked.sum())
        """How many it changes."""
        self._gradients = whitened.gradients.where(marked[:, None, None], 0)
        self._outputs = whitened.outputs
        curvature = moments.curvature_of_gains().where(marked[:, None, None], 0)
        self._channel_units = curvature.diagonal(dim1=1, dim2=2).rsqrt().nan_to_num(posinf=0)
        self._head_units = curvature.sum((1, 2))[:, None].rsqrt().nan_to_num(posinf=0)
        mean = Whitening(whitened.inputs, None)(whitened.mean_input)
        self._constant = mean / whitened.mean_input.square().sum().clamp(min=1)
        """The inputs' products with this are as close to 1 as can be. So it serves as a bias, where there is none."""
        heads, size, _ = curvature.shape
        shapes = {"shift": (size, 1), "mix": (size, size), "gain": (size,), "sharpness": (1,)}
        self.changes = {kind: curvature.new_zeros(heads, *shape, requires_grad=True) for kind, shape in shapes.items()}

    def __call__(self, _: nn.Module, arguments: tuple[Tensor, ...], output: Tensor) -> Tensor:
        x = arguments[0]
        return self._steered(output, x @ self._constant.to(x.dtype))

    def merged(self, weight: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """The weights of a plain layer that gives the same outputs."""
        no_shift = self._constant.new_zeros(1)
        return self._steered(weight.T, self._constant).T, None if bias is None else self._steered(bias, no_shift)

    def _steered(self, rows: Tensor, constants: Tensor) -> Tensor:
        changes = self.changes
        shift = (self._gradients @ changes["shift"]).flatten().to(rows.dtype)
        gains = changes["gain"] * self._channel_units + changes["sharpness"] * self._head_units
        mix = (self._gradients @ changes["mix"] @ self._outputs + gains.diag_embed()).to(rows.dtype)
        rows = rows.addcmul(constants, shift)
        return rows + torch.einsum("...hi,hoi->...ho", rows.unflatten(-1, (len(mix), -1)), mix).flatten(-2)
