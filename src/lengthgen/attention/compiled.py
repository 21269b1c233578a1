"""Attention inside a graph of `torch.compile`.

A call with no mask and no bias is traced, so that the compiler can fuse its rotation with the rest of the model. Any
other is one operator that the compiler does not look into.
"""

import torch
from torch import Tensor

from lengthgen.attention.backends.tiled.kernels import fused
from lengthgen.attention.encoding import Encoding, parts_of
from lengthgen.attention.opaque import attend_opaquely
from lengthgen.attention.pattern import Pattern
from lengthgen.attention.plan import AttentionPlan
from lengthgen.attention.positions import per_token
from lengthgen.attention.tile import Tile, Tokens
from lengthgen.attention.weighting import Weighting
from lengthgen.config.registry import built_in_kind

_TRACED_KINDS = ("rope", "log-n")


def fits_in_graph(parts: list[Encoding]) -> bool:
    """Whether a call can stay inside the graph. Any other ends it, and runs uncompiled.

    The operator sees an encoding's parameters alone, and a user's encoding may depend on other tensors too.
    """
    known = all(built_in_kind(part) is not None or not part.acts_in_attention() for part in parts)
    return known and not torch.compiler.is_exporting() and not torch._C._are_functorch_transforms_active()


def attend_in_graph(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    encoding: Encoding | None,
    pattern: Pattern,
    causal: bool,
    positions: dict[str, Tensor | None],
    *,
    scale: float | Tensor | None = None,
    hidden: Tensor | None = None,
    backend: str = "auto",
    weighting: Weighting | None = None,
    layer: int = 0,
) -> Tensor:
    """Compute one call of `attend`, whose plan is made when the graph runs. No built-in hook reads the `layer`."""
    size, unmasked = (k.shape[0], k.shape[2]), positions["padding"] is None and positions["documents"] is None
    if pattern.full and unmasked and backend == "auto" and _is_traced(q, k, v, parts_of(encoding, weighting)):
        index = torch.arange(size[1], device=k.device)[None]
        ids = index if positions["ids"] is None else per_token("ids", positions["ids"], size, (2, 3)).to(index)
        tokens = Tokens(index, ids if ids.ndim == 3 else ids[..., None])
        return _attend_traced(q, k, v, encoding, Tile(tokens, tokens, 0, index[:, -1] + 1), scale, causal)
    given = {name: x if x is None else per_token(name, x, size, (2, 3)) for name, x in positions.items()}
    tensors = {"q": q, "k": k, "v": v, "hidden": hidden, "pattern": pattern._handle, **given}
    tensors["weighting"] = weighting._handle if weighting is not None and weighting.acts_in_attention() else None
    return attend_opaquely(tensors, encoding, scale, causal, backend)


def layer_in_graph(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    encoding: Encoding | None,
    plan: AttentionPlan,
    scale: float | None,
    hidden: Tensor | None,
) -> Tensor:
    """Compute one layer under a static plan, made outside the graph. The output at padding is not to be read."""
    if plan.needs_no_mask and _is_traced(q, k, v, parts_of(encoding)):
        return _attend_traced(q, k, v, encoding, plan.whole, scale, plan.pattern.causal)
    tensors = {"q": q, "k": k, "v": v, "hidden": hidden, "plan": plan.handle}
    return attend_opaquely(tensors, encoding, scale, plan.pattern.causal, "auto")


def _is_traced(q: Tensor, k: Tensor, v: Tensor, parts: list[Encoding]) -> bool:
    """Whether PyTorch's fused kernel serves the call, after hooks that are known to read no values."""
    fuses = q.device.type == "cpu" or (q.is_cuda and q.dtype != torch.float64 and max(q.shape[3], v.shape[3]) % 8 == 0)
    known = all(not part.acts_in_attention() or built_in_kind(part) in _TRACED_KINDS for part in parts)
    return fuses and known and q.shape[2] == k.shape[2] and q.numel() > 0 and v.numel() > 0


def _attend_traced(
    q: Tensor, k: Tensor, v: Tensor, encoding: Encoding | None, tile: Tile, scale: float | Tensor | None, causal: bool
) -> Tensor:
    if k.shape[1] != q.shape[1]:
        k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    for part in parts_of(encoding):
        q, k = part.transform(q, k, tile)
    if scale is None:
        scale = q.shape[3] ** -0.5
    elif isinstance(scale, Tensor) or scale <= 0:
        q, scale = q * (scale.reshape(()) if isinstance(scale, Tensor) else scale), 1.0
    return fused(q, k, v, None, scale, causal)
