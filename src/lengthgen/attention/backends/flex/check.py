"""Compares a backend with the dense one, on a small call of the same kind as a real one."""

import torch
from torch import Tensor

from lengthgen.attention.backends.dense import DenseBackend
from lengthgen.attention.documents import Attend
from lengthgen.attention.hooks import Hooks
from lengthgen.attention.plan import AttentionPlan
from lengthgen.attention.precision import widen
from lengthgen.devices import rewinding

_ROWS = 2
CHECKED_TOKENS = 320
"""Enough tokens for hidden blocks, whole ones, partial ones and a short last one."""


def disagreement(tested: Attend, inputs: tuple[Tensor, ...], hooks: Hooks, plan: AttentionPlan) -> str:
    """Say how the output or a gradient differs, or return "". The positions are the call's first, the rest random."""
    hooks, plan = _first_tokens(hooks, plan)
    generator = torch.Generator().manual_seed(0)

    def draw(like: Tensor, tokens: int) -> Tensor:
        shape = min(len(like), _ROWS), like.shape[1], tokens, like.shape[3]
        return torch.randn(shape, generator=generator, device="cpu").to(like).requires_grad_(like.requires_grad)

    q, k, v = map(draw, inputs, (len(plan.queries), len(plan.keys), len(plan.keys)))
    direction = plan.zero_padding(torch.randn((*q.shape[:3], v.shape[3]), generator=generator, device="cpu").to(q))
    leaves = _named_leaves(q, k, v, hooks)

    def output_and_gradients(attend: Attend) -> list[Tensor]:
        with rewinding(q.device):  # a hook with dropout draws the same for both backends, and for the real call
            out = plan.zero_padding(attend(q, k, v, hooks, plan))
        results = [out]
        if out.requires_grad and leaves:
            results += torch.autograd.grad(
                out, [*leaves.values()], direction, retain_graph=True, materialize_grads=True
            )
        return [widen(x.detach()) for x in results]

    # These hooks keep a surrounding checkpoint from counting the check's tensors among its own.
    with torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda x: x):
        found = output_and_gradients(tested)
        wanted = output_and_gradients(DenseBackend(q.device.type).attend)
    tolerance = 0.05 if q.element_size() == 2 else 0.005  # float32 may be multiplied as TensorFloat-32
    # A gradient that is zero but for rounding, as that of a constant bias is, has no scale of its own.
    floor = tolerance * max(float(x.norm()) for x in wanted)
    for name, value, reference in zip(["the output", *leaves], found, wanted, strict=False):
        error = float((value - reference).norm())
        if not error <= tolerance * (float(reference.norm()) + floor):  # written so that a NaN fails
            return f'on a small input, {name} differs from that of the "dense" backend, by {error:.2g}'
    return ""


def _first_tokens(hooks: Hooks, plan: AttentionPlan) -> tuple[Hooks, AttentionPlan]:
    """Cut the notes and the plan down to a few rows and their first tokens."""
    first = 0 if plan.host.real is None else int(plan.host.real[0].int().argmax())

    def cut(x: Tensor) -> Tensor:
        return x[:_ROWS, first : first + CHECKED_TOKENS]

    notes = {part: cut(note).detach().clone().requires_grad_(note.requires_grad) for part, note in hooks.notes.items()}
    keys = plan.keys.map(cut)
    queries = min(len(keys), len(plan.queries))
    return hooks.with_notes(notes), AttentionPlan(plan.pattern, keys, queries, plan.cache, plan.host.map(cut))


def _named_leaves(q: Tensor, k: Tensor, v: Tensor, hooks: Hooks) -> dict[str, Tensor]:
    """The tensors that need a gradient, by the name that a message gives that gradient."""
    named = {"q": q, "k": k, "v": v}
    named |= {f"the notes of {type(part).__name__}": note for part, note in hooks.notes.items()}
    for part in hooks.parts:
        named |= {f"{type(part).__name__}.{name}": weight for name, weight in part.named_parameters()}
    return {f"the gradient of {name}": x for name, x in named.items() if x.requires_grad}
