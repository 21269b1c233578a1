"""The way into attention: `plan_and_attend` for a single call, and `attend_layer` for layers that share a plan.

Both put their arguments into a `Call`, which `attend_eagerly` computes: at once, or from an operator of a graph.
"""

import torch
from torch import Tensor

from lengthgen.attention.arguments import check_call, check_tensors
from lengthgen.attention.backends import BackendName, Tiling
from lengthgen.attention.cache import Cache
from lengthgen.attention.compile.graph import attend_in_graph, attend_layer_in_graph, fits_in_graph
from lengthgen.attention.encoding import Encoding, Weighting
from lengthgen.attention.hooks import Observer
from lengthgen.attention.layer import Call, PlanArguments, attend_eagerly, plan_and_attend_eagerly
from lengthgen.attention.pattern import CausalPattern, Pattern
from lengthgen.attention.plan import AttentionPlan
from lengthgen.attention.precision import cast_for_autocast

_CAUSAL = CausalPattern(Pattern.Config())


def plan_and_attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    encoding: Encoding | None = None,
    pattern: Pattern | None = None,
    ids: Tensor | None = None,
    *,
    scale: float | Tensor | None = None,
    padding: Tensor | None = None,
    cache: Cache | None = None,
    hidden: Tensor | None = None,
    documents: Tensor | None = None,
    causal: bool = True,
    backend: BackendName = "auto",
    weighting: Weighting | None = None,
    layer: int = 0,
    observer: Observer | None = None,
    tiling: Tiling | None = None,
) -> Tensor:
    """Check the arguments, make a plan for this call alone, and compute attention under it."""
    call = Call(encoding, weighting, scale, hidden, backend, cache, layer, observer, tiling)
    positions = PlanArguments(_CAUSAL if pattern is None else pattern, causal, ids, padding, documents)
    check_call(call, positions)
    q, k, v = cast_for_autocast(q, k, v)
    check_tensors(q, k, v, encoding, weighting)
    if not torch.compiler.is_compiling():
        return plan_and_attend_eagerly(q, k, v, call, positions)
    if fits_in_graph(call):
        return attend_in_graph(q, k, v, call, positions)
    return torch.compiler.disable(plan_and_attend_eagerly)(q, k, v, call, positions)


def attend_layer(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    encoding: Encoding | None,
    plan: AttentionPlan,
    *,
    scale: float | Tensor | None = None,
    cache: Cache | None = None,
    hidden: Tensor | None = None,
    backend: BackendName = "auto",
    weighting: Weighting | None = None,
    layer: int = 0,
    observer: Observer | None = None,
    tiling: Tiling | None = None,
    zero_padding: bool = True,
) -> Tensor:
    """Compute one layer's attention under the batch's plan, which with a cache covers the new tokens alone."""
    call = Call(encoding, weighting, scale, hidden, backend, cache, layer, observer, tiling, zero_padding)
    q, k, v = cast_for_autocast(q, k, v)
    if not torch.compiler.is_compiling():
        return attend_eagerly(q, k, v, call, plan)
    if plan.static and fits_in_graph(call):
        return attend_layer_in_graph(q, k, v, call, plan)
    return torch.compiler.disable(attend_eagerly)(q, k, v, call, plan)
