"""A decoder whose blocks, or whose whole body, are the user's."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from lengthgen.attention import AttentionPlan, Cache, Observer, Pattern, Shape
from lengthgen.attention.api import check_tensors
from lengthgen.config.registry import Choice, Registry
from lengthgen.config.spec import Spec
from lengthgen.errors import InputError
from lengthgen.model.block import Packing
from lengthgen.model.config import ModelConfig
from lengthgen.model.decoder import Decoder, run_layers
from lengthgen.model.layers import AttentionChoices


class _UsersModule(nn.Module):
    class Config(Spec):
        pass

    config: Any

    def __init__(self, config: Spec, shape: Shape) -> None:
        super().__init__()
        self.config = config
        self.shape = shape


class Block(_UsersModule):
    """Takes the place of the Transformer block in every layer. Override `forward`."""

    def forward(self, x: Tensor, attend: Callable[..., Tensor]) -> Tensor:
        """Map (batch, tokens, width) to the same shape. No output may depend on a later token.

        `attend(q, k, v, hidden=x)` is this layer's attention on (batch, heads, tokens, head_dim) tensors.
        """
        raise InputError(f"{type(self).__name__} must define forward(self, x, attend)")


class Model(_UsersModule):
    """Takes the place of all that lies between the token table and the output head. Override `forward`."""

    def forward(self, x: Tensor, ids: Tensor, attend: Callable[..., Tensor]) -> Tensor:
        """Map the embedded tokens (batch, tokens, width) to the same shape. No output may depend on a later token.

        `ids` is (b, tokens, levels). `attend(q, k, v, hidden=x, layer=0)` is the method's attention, if it is wanted.
        """
        raise InputError(f"{type(self).__name__} must define forward(self, x, ids, attend)")


BLOCKS: Registry[Block] = Registry({}, user_base=Block)
MODELS: Registry[Model] = Registry({}, user_base=Model)


class CustomDecoder(Decoder):
    """Runs the user's modules on whole rows. A module may mix tokens in any way, so decoding runs all tokens again."""

    def __init__(
        self, config: ModelConfig, vocabulary: int, choices: AttentionChoices, levels: int, body: Choice[Any]
    ) -> None:
        self._body = body
        super().__init__(config, vocabulary, choices, levels)

    def _make_blocks(self, shape: Shape) -> list[nn.Module]:
        count = 1 if issubclass(self._body.cls, Model) else shape.layers
        return [self._body.build(replace(shape, layer=layer)) for layer in range(count)]

    def bounding_patterns(self) -> list[Pattern] | None:
        return None

    def features(
        self,
        x: Tensor,
        ids: Tensor,
        real: Tensor | None = None,
        wanted: Tensor | None = None,
        caches: Sequence[Cache] | None = None,
        observers: Sequence[Observer] | None = None,
        **_: Any,
    ) -> Tensor:
        batch, new_tokens = x.shape[:2]
        rows = Packing(batch, new_tokens, real if wanted is None else wanted)
        if caches:
            x, ids, real = _with_past(caches[0], x, ids, real)
        plans = self.plans((batch, x.shape[1]), x.device, ids=ids, padding=real)
        if not plans[0].padded_on_right:
            raise InputError(f"{self._body.kind} is not told of padding, so that must lie on the right")
        if caches and caches[0].length:
            for plan in plans:  # a RoPE scaling follows the final length
                plan.whole.length = plan.keys.index.new_full((1,), caches[0].length)

        def apply_layer(x: Tensor, loop: int, layer: int) -> Tensor:
            block = self.blocks[layer]
            loop_observers = observers[loop * len(plans) :] if observers else None
            attend = partial(self._attend_for_user, plans, loop_observers, x, layer=layer)
            out = block(x, ids, attend) if isinstance(block, Model) else block(x, attend)
            if not isinstance(out, Tensor) or out.shape != x.shape:
                found = tuple(out.shape) if isinstance(out, Tensor) else f"a {type(out).__name__}"
                raise InputError(f"{self._body.kind} must return its input's shape, {tuple(x.shape)}, not {found}")
            return out

        x = run_layers(x, len(self.blocks), self.config.loops, apply_layer)
        return self.final_norm(rows.pack(x[:, x.shape[1] - new_tokens :]))

    def _attend_for_user(
        self,
        plans: list[AttentionPlan],
        observers: Sequence[Observer] | None,
        x: Tensor,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        hidden: Tensor | None = None,
        *,
        layer: int,
    ) -> Tensor:
        if layer not in range(len(plans)):
            raise InputError(f"attend was called for layer {layer}, and model.layers is {len(plans)}")
        q, k = q.to(v.dtype), k.to(v.dtype)
        check_tensors(q, k, v, self.chains[layer])
        if (len(q), q.shape[2], k.shape[2]) != (len(x), x.shape[1], x.shape[1]):
            raise InputError(f"attend needs a query and a key for each token of {tuple(x.shape)}, not {tuple(q.shape)}")
        if hidden is None:
            hidden = x
        rows = Packing(len(x), x.shape[1])
        observer = observers[layer] if observers else None
        return self.attend(layer, plans[layer], rows, q, k, v, hidden.flatten(0, 1), observer=observer)


def _with_past(cache: Cache, x: Tensor, ids: Tensor, real: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
    """Add the new inputs to the cache's earlier inputs, and return all."""
    if real is None:
        real = x.new_ones(x.shape[:2], dtype=torch.bool)
    held = cache.last_inputs
    for name, new in {"x": x, "ids": ids.expand(len(x), -1, -1), "real": real}.items():
        held[name] = torch.cat([held[name], new], 1) if name in held else new
    return held["x"], held["ids"], held["real"]
