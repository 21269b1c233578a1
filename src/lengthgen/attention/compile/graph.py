"""Attention inside a graph of `torch.compile`.

A call with no mask and no bias is traced, so that the compiler can fuse its rotation with the rest of the model. Any
other call is one operator that the compiler does not look into.
"""

import torch
from torch import Tensor

from lengthgen.attention.backends.tiled.kernels import fused, has_fused_kernel
from lengthgen.attention.compile.opaque import attend_opaquely
from lengthgen.attention.encoding import parts_of
from lengthgen.attention.hooks import repeat_heads
from lengthgen.attention.layer import Call, PlanArguments
from lengthgen.attention.plan import AttentionPlan, check_per_token, with_levels
from lengthgen.attention.tile import Tile, Tokens
from lengthgen.config.registry import built_in_kind

_TRACED_KINDS = ("rope", "log-n")
"""The encodings whose only hook is a `transform` that reads no tensor's values."""


def fits_in_graph(call: Call) -> bool:
    """Whether a call can stay inside the graph. Any other call ends the graph, and runs uncompiled."""
    if call.cache is not None:  # a cache changes its own sizes
        return False
    # The operator sees an encoding's parameters alone, and a user's encoding may depend on other tensors too.
    built_in = all(built_in_kind(part) is not None or not part.acts_in_attention() for part in call.parts())
    return built_in and not torch.compiler.is_exporting() and not torch._C._are_functorch_transforms_active()


def attend_in_graph(q: Tensor, k: Tensor, v: Tensor, call: Call, positions: PlanArguments) -> Tensor:
    """Compute one call of `attend`, whose plan is made when the graph runs."""
    size = k.shape[0], k.shape[2]
    ids = check_per_token("ids", positions.ids, size)
    padding = check_per_token("padding", positions.padding, size)
    documents = check_per_token("documents", positions.documents, size)
    if not (positions.pattern.full and padding is None and documents is None and _is_traced(q, k, v, call)):
        return attend_opaquely(
            q, k, v, call, PlanArguments(positions.pattern, positions.causal, ids, padding, documents)
        )
    index = torch.arange(k.shape[2], device=k.device)[None]
    tokens = Tokens(index, with_levels(index if ids is None else ids.to(index)))
    return _attend_traced(q, k, v, call, Tile(tokens, tokens, length=index[:, -1] + 1), positions.causal)


def attend_layer_in_graph(q: Tensor, k: Tensor, v: Tensor, call: Call, plan: AttentionPlan) -> Tensor:
    """Compute one layer under a static plan, made outside the graph. The output at padding is not to be read."""
    if plan.needs_no_mask and _is_traced(q, k, v, call):
        return _attend_traced(q, k, v, call, plan.whole, plan.pattern.causal)
    return attend_opaquely(q, k, v, call, plan)


def _is_traced(q: Tensor, k: Tensor, v: Tensor, call: Call) -> bool:
    """Whether PyTorch's fused kernel serves an unmasked call, after hooks that the compiler can trace."""
    traceable = all(not part.acts_in_attention() or built_in_kind(part) in _TRACED_KINDS for part in call.parts())
    if not (traceable and call.backend == "auto" and has_fused_kernel(q.device.type, q, v)):
        return False
    return q.shape[2] == k.shape[2] and q.numel() > 0 and v.numel() > 0


def _attend_traced(q: Tensor, k: Tensor, v: Tensor, call: Call, tile: Tile, causal: bool) -> Tensor:
    k, v = repeat_heads(k, q), repeat_heads(v, q)
    for part in parts_of(call.encoding):
        q, k = part.transform(q, k, tile)
    scale = q.shape[3] ** -0.5 if call.scale is None else call.scale
    # The kernel takes only a positive number, so any other scale goes into the queries.
    if isinstance(scale, Tensor):
        return fused(q * scale.reshape(()), k, v, None, 1.0, causal)
    if scale <= 0:
        return fused(q * scale, k, v, None, 1.0, causal)
    return fused(q, k, v, None, scale, causal)
