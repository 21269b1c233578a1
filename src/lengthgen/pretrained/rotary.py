"""A model's rotary module: reading its frequencies, and giving it others."""

import copy
from contextlib import ExitStack
from typing import Any, Literal

import torch
from torch import Tensor

from lengthgen.attention import Shape, Tile
from lengthgen.encodings.rope_scaling import SCALINGS
from lengthgen.encodings.rotation import Rotation
from lengthgen.errors import describe
from lengthgen.pretrained.methods import ExtensionMethod
from lengthgen.pretrained.model_info import UnsupportedError, table_rows

Pairing = Literal["adjacent", "halves"]


class RotaryModule:
    """Reads and replaces the one module that makes the cosines and sines for all layers of a model."""

    def __init__(self, model: Any) -> None:
        found = [part for part in model.modules() if isinstance(getattr(part, "inv_freq", None), Tensor)]
        if rows := table_rows(model):
            raise UnsupportedError(f'it has a learned table of {rows:,} positions, so only "truncate" applies')
        if len(found) != 1:
            raise UnsupportedError("it has no single rotary module (RoPE) that serves all layers")
        self.module = found[0]
        self.parameters: dict[str, Any] = dict(getattr(self._fresh(1).config, "rope_parameters", None) or {})
        if "rope_theta" not in self.parameters:
            raise UnsupportedError("its config has no rope_parameters.rope_theta")
        self.channels = 2 * len(self.module.inv_freq)

    def _fresh(self, length: int, **changes: Any) -> Any:
        """Build the module anew, as after an input of this length. The model's own may be rounded, or stale."""
        try:
            with torch.device("cpu"), torch.inference_mode(False):
                config = copy.deepcopy(self.module.config)
                config.update(changes)
                module = type(self.module)(config)
                module(torch.zeros(1), torch.tensor([[length - 1]]))
                module.attention_scaling = float(module.attention_scaling)
        except Exception as error:
            raise UnsupportedError(f"its rotary module is of an unknown kind ({describe(error)})") from error
        module.rope_type = "default"  # from now on it keeps its frequencies
        return module

    def entry(self, method: ExtensionMethod) -> dict[str, Any] | None:
        """The `rope_parameters` that apply a method. A config cannot hold one scaling on top of another."""
        plain = self.parameters.get("rope_type") == "default"
        return method.rope_parameters(self.parameters, self.channels) if plain else None

    def scale(self, method: ExtensionMethod, undo: ExitStack) -> None:
        """Stretch the frequencies that the model has at its trained length."""
        if (entry := self.entry(method)) is not None:
            # transformers' own arithmetic: on Pythia, the last bit of a frequency moves the loss by 1e-4.
            module = self._fresh(method.length, rope_parameters=entry, max_position_embeddings=method.trained)
        else:
            module = self._fresh(method.trained)
        if entry is None and (scaling := method.scaling()) is not None:
            rule = SCALINGS.choose(scaling).build(self.channels, self.parameters["rope_theta"])
            rates, gain = rule.apply(module.inv_freq.double(), None)
            module.inv_freq, module.attention_scaling = rates.float(), module.attention_scaling * float(gain)

        def substitute(_: Any, arguments: Any, keywords: Any, output: Any) -> Any:
            device = (arguments[0] if arguments else keywords["x"]).device
            return module.to(device)(*arguments, **keywords)

        undo.callback(self.module.register_forward_hook(substitute, with_kwargs=True).remove)

    def switch_off(self, undo: ExitStack) -> None:
        """Make the module return cos = 1 and sin = 0, so that attention and the cache get unrotated inputs."""

        def identity(_: Any, arguments: Any, output: Any) -> tuple[Tensor, Tensor]:
            cos, sin = output
            return torch.ones_like(cos), torch.zeros_like(sin)

        undo.callback(self.module.register_forward_hook(identity).remove)

    def rotation(self, length: int, pairing: Pairing, shape: Shape) -> Rotation:
        """The rotation that the model applies to an input of this length, as an encoding."""
        module = self._fresh(length)
        config = Rotation.Config(pairing=pairing, fraction=self.channels / shape.head_dim)
        return _ModelRotation(config, shape, module.inv_freq.double(), module.attention_scaling)


class _ModelRotation(Rotation):
    """Turns channels by a model's own frequencies."""

    def __init__(self, config: Rotation.Config, shape: Shape, rates: Tensor, gain: float) -> None:
        super().__init__(config, shape)
        self.rates, self.gain = rates, gain

    def transform(self, q: Tensor, k: Tensor, tile: Tile) -> tuple[Tensor, Tensor]:
        at_q, at_k = self.steps(tile)
        rates = self.rates.to(at_q.device)
        return self.turn(q, at_q * rates, self.gain), self.turn(k, at_k * rates, self.gain)
