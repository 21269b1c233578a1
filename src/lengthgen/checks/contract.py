"""Checks what every encoding must satisfy under every pattern. `lengthgen check` and the test suite both run it."""

import math
from collections.abc import Callable, Iterator
from copy import deepcopy
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from lengthgen.attention import Cache, Encoding, Pattern, Shape, attend_layer, plan_attention
from lengthgen.attention.backends.tiled.tiles import Tiling
from lengthgen.attention.hooks import unsuited
from lengthgen.errors import OutOfRangeError, describe
from lengthgen.patterns import PATTERNS

SHAPE = Shape(heads=4, head_dim=8, width=32, layers=2)
CHECKED_PATTERNS: dict[str, dict[str, Any]] = {
    "causal": {"kind": "causal"},
    "window": {"kind": "window", "size": 7},
    "window with sinks": {"kind": "window", "size": 5, "sinks": 2},
    "blockwise": {"kind": "blockwise", "block": 6},
    "id-window": {"kind": "id-window", "behind": 2, "ahead": 1, "sinks": 1},
    "stencil": {"kind": "stencil", "offsets": [[-4], [-1], [0], [2]], "sinks": 1},
}
WHOLE = Tiling(values=2**30, rows=2**20, kept=2**40, gather_from=2**30)
SMALL = Tiling(values=1500, rows=5, kept=0, gather_from=0)
_BATCH, _TOKENS, _FAR = 2, 29, 1_000_000


class ContractViolation(Exception):
    """Raised when an encoding breaks the contract."""


@dataclass
class CheckResult:
    """The outcome of one check under one pattern. `fault` is None if it passed."""

    check: str
    pattern: str
    fault: str | None


class ContractHarness:
    """Two attention layers with fixed random weights, around the encoding under test."""

    def __init__(self, encoding: Encoding, pattern: Pattern, device: str = "cpu") -> None:
        self.encoding, self.pattern, self.device = deepcopy(encoding).to(device).eval(), pattern, device
        self.random = torch.Generator().manual_seed(0)
        width = encoding.shape.width
        self.weights = self.draw(2, width, 3 * width) / math.sqrt(width)
        self.x = self.draw(_BATCH, _TOKENS, width)
        self.ids = torch.arange(_TOKENS, device=device).expand(_BATCH, -1)
        size = self.encoding.embed(self.x, self.ids[..., None]).detach().square().mean().sqrt()
        self.growth = float(size.nan_to_num(1, 1).round().clamp(min=1))
        """How much `embed` enlarges the input. It is divided out, since the tolerances are for values near 1."""

    def draw(self, *size: int) -> Tensor:
        return torch.randn(size, generator=self.random).to(self.device)

    def id_layouts(self) -> Iterator[tuple[str, Tensor]]:
        yield "consecutive IDs", self.ids
        if not self.pattern.needs_consecutive_ids:
            yield "IDs that skip", (self.draw(_BATCH, _TOKENS).abs() * 1.5 + 1).long().cumsum(1)
            if not any(part.needs_rising_ids for part in self.encoding.parts()):
                yield (
                    "IDs that repeat and fall",
                    (self.ids - torch.tensor([[11], [17]], device=self.device)).abs() % 9,
                )

    def run(
        self,
        x: Tensor,
        ids: Tensor,
        tiling: Tiling | None = WHOLE,
        padding: Tensor | None = None,
        caches: list[Cache] | None = None,
        encoding: Encoding | None = None,
    ) -> Tensor:
        """Run both layers on (batch, tokens, width) inputs. With no tiling, they use the dense backend."""
        encoding = encoding or self.encoding
        x = encoding.embed(x, ids[..., None]) / self.growth
        last, backend = caches[0].last if caches else None, "dense" if tiling is None else "tiled"
        plan = plan_attention(self.pattern, (x.shape[0], x.shape[1]), x.device, ids=ids, padding=padding, last=last)
        for layer, weight in enumerate(self.weights):
            q, k, v = (x @ weight.to(x.dtype)).unflatten(-1, (3, encoding.shape.heads, -1)).permute(2, 0, 3, 1, 4)
            cache = caches[layer] if caches else None
            options: dict[str, Any] = {"backend": backend, "tiling": tiling, "layer": layer}
            mixed = attend_layer(q, k, v, encoding, plan, cache=cache, hidden=x, **options)
            x = x + mixed.transpose(1, 2).flatten(2)
        return x

    def in_float64(self) -> Encoding:
        return deepcopy(self.encoding).double()


def _require(found: Tensor, wanted: Tensor, tolerance: float, fault: str) -> None:
    error = float((found.detach().double() - wanted.detach().double()).abs().max())
    if not error <= tolerance:
        raise ContractViolation(f"{fault} (off by {error:.2g}; {tolerance:g} is allowed)")


def check_causality(harness: ContractHarness) -> None:
    """Later tokens change nothing."""
    for name, ids in harness.id_layouts():
        for cut in (1, 12, _TOKENS - 1):
            other = torch.cat([harness.x[:, :cut], 3 * harness.draw(_BATCH, _TOKENS - cut, harness.x.shape[2])], 1)
            later = torch.cat([ids[:, :cut], ids[:, cut:] + 2], 1)
            found, wanted = harness.run(other, later)[:, :cut], harness.run(harness.x, ids)[:, :cut]
            _require(found, wanted, 1e-5, f"with {name}, changing token {cut} and later changed earlier outputs")


def check_tiling(harness: ContractHarness) -> None:
    """Tiled and fused attention equal the dense definition."""
    for name, ids in harness.id_layouts():
        wanted = harness.run(harness.x.double(), ids, None, encoding=harness.in_float64())
        for tiling in (WHOLE, SMALL):
            _require(harness.run(harness.x, ids, tiling), wanted, 2e-5, f"with {name}, the result depends on the tiles")


def check_cache(harness: ContractHarness) -> None:
    """Decoding through the cache equals a full pass."""
    for name, ids in harness.id_layouts():
        for tiling in (WHOLE, SMALL):
            caches, sizes = [Cache(_TOKENS), Cache(_TOKENS)], [9, 1, 1, 4, *[1] * (_TOKENS - 15)]
            steps = zip(harness.x.split(sizes, 1), ids.split(sizes, 1), strict=True)
            found = torch.cat([harness.run(x, some, tiling, caches=caches) for x, some in steps], 1)
            _require(found, harness.run(harness.x, ids), 1e-5, f"with {name}, cached decoding differs from a full pass")


def check_padding(harness: ContractHarness) -> None:
    """Padding on the left, on the right or in between changes nothing."""
    slots = torch.arange(_TOKENS + 6, device=harness.device)
    layouts = [
        (slots >= 6, slots < _TOKENS),
        (slots < _TOKENS,) * 2,
        ((slots % 6 != 2), (slots >= 2) & (slots < 31)),
    ]
    for name, ids in harness.id_layouts():
        wanted = harness.run(harness.x, ids).flatten(0, 1)
        for rows in layouts:
            real = torch.stack(rows)
            x, padded = (
                9 * harness.draw(*real.shape, harness.x.shape[2]),
                torch.full_like(real, 3, dtype=torch.int64),
            )
            x[real], padded[real] = harness.x.flatten(0, 1), ids.flatten()
            for tiling in (WHOLE, SMALL):
                _require(
                    harness.run(x, padded, tiling, real)[real],
                    wanted,
                    1e-5,
                    f"with {name}, padding changed the output",
                )
            caches = [Cache(_TOKENS), Cache(_TOKENS)]
            steps = zip(*(values.split([4, 8, 1, 1, 21], 1) for values in (x, padded, real)), strict=True)
            found = torch.cat([harness.run(a, b, SMALL, c, caches) for a, b, c in steps], 1)
            _require(found[real], wanted, 1e-5, f"with {name}, padding changed cached decoding")


def check_state(harness: ContractHarness) -> None:
    """No call changes the next."""
    first = harness.run(harness.x, harness.ids)
    harness.run(harness.x.repeat(1, 5, 1), torch.arange(5 * _TOKENS, device=harness.device)[None])
    with torch.autocast(harness.x.device.type, torch.bfloat16):
        harness.run(harness.x, harness.ids)
    _require(harness.run(harness.x, harness.ids), first, 0, "the same input gave another output after other calls")


def check_precision(harness: ContractHarness) -> None:
    """Only rounding is lost in 16 bits and under autocast, even at IDs past 1,024, which 16 bits merge."""
    ids = harness.ids + 2001
    try:
        wanted = harness.run(harness.x, ids)
    except OutOfRangeError:
        wanted = harness.run(harness.x, ids := harness.ids)
    for dtype, tolerance in ((torch.float16, 0.03), (torch.bfloat16, 0.2)):
        found = harness.run(harness.x.to(dtype), ids, encoding=deepcopy(harness.encoding).to(dtype))
        _require(found, wanted, tolerance, f"the output is wrong in {dtype}")
        with torch.autocast(harness.x.device.type, dtype):
            _require(harness.run(harness.x, ids), wanted, tolerance, f"the output is wrong under autocast to {dtype}")


def check_far_ids(harness: ContractHarness) -> None:
    """IDs near a million are as exact as small ones, or are refused."""
    try:
        far = harness.run(harness.x, harness.ids + _FAR)
    except OutOfRangeError:
        return
    wanted = harness.run(harness.x.double(), harness.ids + _FAR, None, encoding=harness.in_float64())
    _require(far, wanted, 2e-5, "the output is inexact at IDs near 1,000,000")
    near = harness.run(harness.x, harness.ids)
    shifts = ((3, 1e-4), (100, 1e-4), (1500, 2e-3))
    if all(torch.allclose(near, harness.run(harness.x, harness.ids + shift), atol=error) for shift, error in shifts):
        _require(far, near, 1e-4, "small shifts of the IDs change nothing, but a shift by 1,000,000 does")


def check_gradients(harness: ContractHarness) -> None:
    """Gradients equal those of the dense definition, and reach every weight."""
    encoding, direction = harness.in_float64(), harness.draw(*harness.x.shape).double()
    named = {"the input": harness.x.double().requires_grad_()}
    named |= {name: weight for name, weight in encoding.named_parameters() if weight.requires_grad}
    for layout, ids in harness.id_layouts():
        with torch.enable_grad():
            outputs = [
                harness.run(named["the input"], ids, tiling, encoding=encoding) for tiling in (None, WHOLE, SMALL)
            ]
            wanted, *others = (
                torch.autograd.grad(out, list(named.values()), direction, allow_unused=True) for out in outputs
            )
        for name, reference, *found in zip(named, wanted, *others, strict=True):
            if reference is None or any(gradient is None for gradient in found):
                raise ContractViolation(f"no gradient reaches {name}")
            for gradient in found:
                _require(gradient, reference, 1e-5, f"with {layout}, the gradient of {name} is wrong")


CHECKS: dict[str, Callable[[ContractHarness], None]] = {
    "causality": check_causality,
    "tiling": check_tiling,
    "cache": check_cache,
    "padding": check_padding,
    "state": check_state,
    "precision": check_precision,
    "far IDs": check_far_ids,
    "gradients": check_gradients,
}


@torch.no_grad()
def run_contract(
    encoding: Encoding, device: str = "cpu", patterns: dict[str, Pattern] | None = None
) -> list[CheckResult]:
    """Run every check on an encoding or a weighting, under each of these patterns that suits it. By default all."""
    patterns = patterns or {name: PATTERNS.choose(options).build() for name, options in CHECKED_PATTERNS.items()}
    results = []
    for check, test in CHECKS.items():
        for name, pattern in patterns.items():
            fault = None
            if any(unsuited(type(part), pattern) for part in encoding.parts()):
                continue
            try:
                test(ContractHarness(encoding, pattern, device))
            except ContractViolation as violation:
                fault = str(violation)
            except Exception as error:  # a user's hook may raise anything
                fault = f"it raised {describe(error)}"
            results.append(CheckResult(check, name, fault))
    return results
