"""Two small changes to queries and keys, which undo most of what a new RoPE base does to short inputs.

A head finds a position mostly by the constant part of its queries and keys, and by which channels carry that. So each
head gets a shift, and a mix of its channels. With few numbers to learn, both take far larger steps than a matrix could.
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

    def __init__(self, whitened: LayerMoments, marked: Tensor) -> None:
        self._gradients = whitened.gradients.where(marked[:, None, None], 0)
        self._outputs = whitened.outputs
        self.count = int(marked.sum()) * whitened.outputs.shape[1]
        """The channels that it changes."""
        mean = Whitening(whitened.inputs, None)(whitened.mean_input)
        self._constant = mean / whitened.mean_input.square().sum().clamp(min=1)
        """The inputs' products with this are as close to 1 as can be. So it serves as a bias, where there is none."""
        self.shift = torch.zeros_like(whitened.outputs[..., :1], requires_grad=True)
        self.mix = torch.zeros_like(whitened.outputs, requires_grad=True)

    def __call__(self, _: nn.Module, arguments: tuple[Tensor, ...], output: Tensor) -> Tensor:
        x = arguments[0]
        return self._steered(output, x @ self._constant.to(x.dtype))

    def merged(self, weight: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """The weights of a plain layer that gives the same outputs."""
        no_shift = self._constant.new_zeros(1)
        return self._steered(weight.T, self._constant).T, None if bias is None else self._steered(bias, no_shift)

    def _steered(self, rows: Tensor, constants: Tensor) -> Tensor:
        shift = (self._gradients @ self.shift).flatten().to(rows.dtype)
        mix = (self._gradients @ self.mix @ self._outputs).to(rows.dtype)
        rows = rows.addcmul(constants, shift)
        return rows + torch.einsum("...hi,hoi->...ho", rows.unflatten(-1, (len(mix), -1)), mix).flatten(-2)
