"""The way into attention: `plan_and_attend` for a single call, and `attend_layer` for layers that share a plan.

Both take a `Call`, which `attend_eagerly` computes: at once, or from an operator of a graph.
"""

from typing import get_args

import torch
from torch import Tensor

from lengthgen.attention.backends import BackendName
from lengthgen.attention.cache import Cache
from lengthgen.attention.compiled import attend_in_graph, attend_layer_in_graph, fits_in_graph
from lengthgen.attention.encoding import Encoding, Weighting
from lengthgen.attention.layer import Call, PlanArguments, attend_eagerly, plan_and_attend_eagerly
from lengthgen.attention.pattern import Pattern, name_of
from lengthgen.attention.plan import AttentionPlan
from lengthgen.attention.precision import cast_for_autocast
from lengthgen.config.registry import built_in_kind
from lengthgen.errors import InputError, suggest

_BACKENDS = get_args(BackendName)


def plan_and_attend(q: Tensor, k: Tensor, v: Tensor, call: Call, positions: PlanArguments) -> Tensor:
    """Check the arguments, make a plan for this call alone, and compute attention under it."""
    _check_call(call, positions)
    q, k, v = cast_for_autocast(q, k, v)
    check_tensors(q, k, v, call.encoding, call.weighting)
    if not torch.compiler.is_compiling():
        return plan_and_attend_eagerly(q, k, v, call, positions)
    if fits_in_graph(call):
        return attend_in_graph(q, k, v, call, positions)
    return torch.compiler.disable(plan_and_attend_eagerly)(q, k, v, call, positions)


def attend_layer(q: Tensor, k: Tensor, v: Tensor, call: Call, plan: AttentionPlan) -> Tensor:
    """Compute one layer's attention under the batch's plan, which with a cache covers the new tokens alone."""
    q, k, v = cast_for_autocast(q, k, v)
    if not torch.compiler.is_compiling():
        return attend_eagerly(q, k, v, call, plan)
    if plan.static and fits_in_graph(call):
        return attend_layer_in_graph(q, k, v, call, plan)
    return torch.compiler.disable(attend_eagerly)(q, k, v, call, plan)


def _check_call(call: Call, positions: PlanArguments) -> None:
    """Refuse objects of the wrong type, options that do not exist, and options that cannot hold together."""
    _check_type("encoding", call.encoding, Encoding, "lengthgen.encoding")
    _check_type("pattern", positions.pattern, Pattern, "lengthgen.pattern")
    _check_type("cache", call.cache, Cache, "lengthgen.Cache")
    _check_type("weighting", call.weighting, Weighting, "lengthgen.weighting")
    if call.backend not in _BACKENDS:
        raise InputError(f'unknown backend "{call.backend}". {suggest(str(call.backend), _BACKENDS)}')
    if not isinstance(positions.causal, bool):
        raise InputError(f"causal must be True or False, not {positions.causal!r}")
    if call.cache is not None and positions.documents is not None:
        raise InputError("a cache holds one document per row, so it cannot be used with documents")
    if call.cache is not None and not positions.causal:
        raise InputError("a cache cannot be used with causal=False, where new tokens would change earlier outputs")
    if not positions.causal:
        for part in call.parts():
            _check_two_sided(part)


def _check_type(name: str, value: object, wanted: type, maker: str) -> None:
    if value is not None and not isinstance(value, wanted):
        raise InputError(f"{name} must come from {maker}(...), not be a {type(value).__name__}")


def _check_two_sided(part: Encoding) -> None:
    if part.uses("two_sided_bias") and not part._has_form("two_sided_bias", "bias"):
        raise InputError(f"{type(part).__name__} overrides bias, so causal=False needs its own two_sided_bias too")
    if part.acts_in_attention() and not part.two_sided:
        family = "weighting" if isinstance(part, Weighting) else "encoding"
        message = f'the {family} "{name_of(part)}" has no two-sided form, so it cannot be used with causal=False'
        if built_in_kind(part) is None:
            message += ". If its hooks hold for later keys too, set two_sided = True in it."
        raise InputError(message)


def check_tensors(
    q: Tensor, k: Tensor, v: Tensor, encoding: Encoding | None, weighting: Weighting | None = None
) -> None:
    """Refuse queries, keys and values that do not fit each other, the encoding or the weighting."""
    if not q.ndim == k.ndim == v.ndim == 4:
        fault = "q, k and v must be (batch, heads, tokens, head_dim)"
    elif k.shape[:3] != v.shape[:3] or q.shape[0] != k.shape[0] or q.shape[3] != k.shape[3]:
        fault = "k and v must agree in batch, heads and tokens, and q and k in batch and head_dim"
    elif k.shape[1] == 0 or q.shape[1] % k.shape[1]:
        fault = "the query heads must be a multiple of the key heads"
    elif q.shape[3] == 0:
        fault = "q and k have no channels"
    elif q.shape[2] > k.shape[2]:
        fault = "there are more queries than keys"
    elif not (q.dtype == k.dtype == v.dtype and q.is_floating_point()):
        fault = f"q, k and v must share one floating-point dtype, not {q.dtype}, {k.dtype} and {v.dtype}"
    elif encoding is not None and (encoding.shape.heads, encoding.shape.head_dim) != (q.shape[1], q.shape[3]):
        fault = f"the encoding was built for {encoding.shape.heads} heads of {encoding.shape.head_dim}"
    elif weighting is not None and weighting.shape.heads not in (1, q.shape[1]):
        raise InputError(f"the weighting was built for {weighting.shape.heads} heads, and q has {q.shape[1]}")
    else:
        return
    raise InputError(f"{fault}; got q {tuple(q.shape)}, k {tuple(k.shape)}, v {tuple(v.shape)}")
