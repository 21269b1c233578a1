"""Checks what every encoding must satisfy under every pattern.

The test suite runs these checks, and so does `lengthgen check`, which shows the docstring of each.
"""

import math
from collections.abc import Callable, Iterator
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor

from lengthgen.attention import Cache, Call, Encoding, Pattern, Shape, attend_layer, plan_attention
from lengthgen.attention.backends.tiled.tiles import Tiling
from lengthgen.attention.hooks import pattern_conflict
from lengthgen.checks import Faults, Violation, reason_for
from lengthgen.errors import OutOfRangeError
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
"""One tile for the whole input."""
SMALL = Tiling(values=1500, rows=5, kept=0, gather_from=0)
"""Many tiles, of which none is kept."""
_BATCH = 2
_TOKENS = 29
_FAR = 1_000_000


class _Harness:
    """Two attention layers with fixed random weights, around the encoding under test."""

    def __init__(self, encoding: Encoding, pattern: Pattern, device: str) -> None:
        self.encoding = deepcopy(encoding).to(device).eval()
        self.pattern = pattern
        self.device = device
        self.random = torch.Generator().manual_seed(0)
        self.width = encoding.shape.width
        self.weights = self.draw(2, self.width, 3 * self.width) / math.sqrt(self.width)
        self.x = self.draw(_BATCH, _TOKENS, self.width)
        self.ids = torch.arange(_TOKENS, device=device).expand(_BATCH, -1)
        size = self.encoding.embed(self.x, self.ids[..., None]).detach().square().mean().sqrt()
        self.growth = float(size.nan_to_num(1, 1).round().clamp(min=1))
        """How much `embed` enlarges the input. It is divided out, since the tolerances are for values near 1."""

    def draw(self, *size: int) -> Tensor:
        return torch.randn(size, generator=self.random).to(self.device)

    def id_layouts(self) -> Iterator[tuple[str, Tensor]]:
        """Yield each kind of IDs that the pattern and the encoding accept, with its name."""
        yield "consecutive IDs", self.ids
        if self.pattern.needs_consecutive_ids:
            return
        yield "IDs that skip", (self.draw(_BATCH, _TOKENS).abs() * 1.5 + 1).long().cumsum(1)
        if not any(part.needs_rising_ids for part in self.encoding.parts()):
            turns = torch.tensor([[11], [17]], device=self.device)
            yield "IDs that repeat and fall", (self.ids - turns).abs() % 9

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
        last = caches[0].last if caches else None
        plan = plan_attention(self.pattern, (x.shape[0], x.shape[1]), x.device, ids=ids, padding=padding, last=last)
        options: dict[str, Any] = {"backend": "dense" if tiling is None else "tiled", "tiling": tiling}
        for layer, weight in enumerate(self.weights):
            q, k, v = (x @ weight.to(x.dtype)).unflatten(-1, (3, encoding.shape.heads, -1)).permute(2, 0, 3, 1, 4)
            cache = caches[layer] if caches else None
            mixed = attend_layer(q, k, v, Call(encoding, cache=cache, hidden=x, layer=layer, **options), plan)
            x = x + mixed.transpose(1, 2).flatten(2)
        return x

    def decode(self, x: Tensor, ids: Tensor, tiling: Tiling, sizes: list[int], padding: Tensor | None = None) -> Tensor:
        """Run the input through the caches, in steps of these numbers of tokens."""
        caches = [Cache(_TOKENS), Cache(_TOKENS)]
        outputs = []
        for step in torch.arange(x.shape[1], device=self.device).split(sizes):
            real = None if padding is None else padding[:, step]
            outputs.append(self.run(x[:, step], ids[:, step], tiling, real, caches))
        return torch.cat(outputs, 1)

    def definition(self, ids: Tensor) -> Tensor:
        """The output of the dense backend in float64."""
        return self.run(self.x.double(), ids, None, encoding=deepcopy(self.encoding).double())


def _require(found: Tensor, wanted: Tensor, tolerance: float, reason: str) -> None:
    error = float((found.detach().double() - wanted.detach().double()).abs().max())
    if not error <= tolerance:  # so that NaN fails too
        raise Violation(f"{reason} (off by {error:.2g}; {tolerance:g} is allowed)")


def _check_causality(harness: _Harness) -> None:
    """Later tokens change nothing."""
    for name, ids in harness.id_layouts():
        for cut in (1, 12, _TOKENS - 1):
            other_x = torch.cat([harness.x[:, :cut], 3 * harness.draw(_BATCH, _TOKENS - cut, harness.width)], 1)
            other_ids = torch.cat([ids[:, :cut], ids[:, cut:] + 2], 1)
            found = harness.run(other_x, other_ids)[:, :cut]
            wanted = harness.run(harness.x, ids)[:, :cut]
            _require(found, wanted, 1e-5, f"with {name}, changing token {cut} and later changed earlier outputs")


def _check_tiling(harness: _Harness) -> None:
    """Tiled and fused attention equal the dense definition."""
    for name, ids in harness.id_layouts():
        wanted = harness.definition(ids)
        for tiling in (WHOLE, SMALL):
            _require(harness.run(harness.x, ids, tiling), wanted, 2e-5, f"with {name}, the result depends on the tiles")


def _check_cache(harness: _Harness) -> None:
    """Decoding through the cache equals a full pass."""
    sizes = [9, 1, 1, 4] + [1] * (_TOKENS - 15)
    for name, ids in harness.id_layouts():
        for tiling in (WHOLE, SMALL):
            found = harness.decode(harness.x, ids, tiling, sizes)
            _require(found, harness.run(harness.x, ids), 1e-5, f"with {name}, cached decoding differs from a full pass")


def _check_padding(harness: _Harness) -> None:
    """Padding on the left, on the right or in between changes nothing."""
    slots = torch.arange(_TOKENS + 6, device=harness.device)
    left = slots >= 6
    right = slots < _TOKENS
    between = slots % 6 != 2
    both_ends = (slots >= 2) & (slots < _TOKENS + 2)
    for name, ids in harness.id_layouts():
        wanted = harness.run(harness.x, ids).flatten(0, 1)
        for rows in ((left, right), (right, right), (between, both_ends)):
            real = torch.stack(rows)
            x = 9 * harness.draw(*real.shape, harness.width)  # large values, so that a leak from padding shows
            x[real] = harness.x.flatten(0, 1)
            padded_ids = torch.full_like(real, 3, dtype=torch.int64)
            padded_ids[real] = ids.flatten()
            for tiling in (WHOLE, SMALL):
                found = harness.run(x, padded_ids, tiling, real)
                _require(found[real], wanted, 1e-5, f"with {name}, padding changed the output")
            found = harness.decode(x, padded_ids, SMALL, [4, 8, 1, 1, 21], real)
            _require(found[real], wanted, 1e-5, f"with {name}, padding changed cached decoding")


def _check_state(harness: _Harness) -> None:
    """No call changes the next."""
    first = harness.run(harness.x, harness.ids)
    # A longer input and another precision are what would make an encoding rebuild a table that it keeps.
    harness.run(harness.x.repeat(1, 5, 1), torch.arange(5 * _TOKENS, device=harness.device)[None])
    with torch.autocast(harness.x.device.type, torch.bfloat16):
        harness.run(harness.x, harness.ids)
    _require(harness.run(harness.x, harness.ids), first, 0, "the same input gave another output after other calls")


def _check_precision(harness: _Harness) -> None:
    """Only rounding is lost in 16 bits and under autocast, even at IDs past 1,024, which 16 bits merge."""
    ids = harness.ids + 2001
    try:
        wanted = harness.run(harness.x, ids)
    except OutOfRangeError:
        ids = harness.ids
        wanted = harness.run(harness.x, ids)
    for dtype, tolerance in ((torch.float16, 0.03), (torch.bfloat16, 0.2)):
        found = harness.run(harness.x.to(dtype), ids, encoding=deepcopy(harness.encoding).to(dtype))
        _require(found, wanted, tolerance, f"the output is wrong in {dtype}")
        with torch.autocast(harness.x.device.type, dtype):
            _require(harness.run(harness.x, ids), wanted, tolerance, f"the output is wrong under autocast to {dtype}")


def _check_far_ids(harness: _Harness) -> None:
    """IDs near a million are as exact as small ones, or are refused."""
    try:
        far = harness.run(harness.x, harness.ids + _FAR)
    except OutOfRangeError:
        return
    _require(far, harness.definition(harness.ids + _FAR), 2e-5, "the output is inexact at IDs near 1,000,000")
    # A hook that casts to float32 is as inexact in the definition. If the encoding is relative, a shift shows that.
    near = harness.run(harness.x, harness.ids)
    shifts = ((3, 1e-4), (100, 1e-4), (1500, 2e-3))
    if all(torch.allclose(near, harness.run(harness.x, harness.ids + shift), atol=error) for shift, error in shifts):
        _require(far, near, 1e-4, "small shifts of the IDs change nothing, but a shift by 1,000,000 does")


def _check_gradients(harness: _Harness) -> None:
    """Gradients equal those of the dense definition, and reach every weight."""
    encoding = deepcopy(harness.encoding).double()
    direction = harness.draw(*harness.x.shape).double()
    x = harness.x.double().requires_grad_()
    inputs = {"the input": x} | {name: weight for name, weight in encoding.named_parameters() if weight.requires_grad}

    @torch.enable_grad()
    def gradients(ids: Tensor, tiling: Tiling | None) -> tuple[Tensor, ...]:
        output = harness.run(x, ids, tiling, encoding=encoding)
        return torch.autograd.grad(output, list(inputs.values()), direction, allow_unused=True)

    for layout, ids in harness.id_layouts():
        by_tiling = [gradients(ids, tiling) for tiling in (None, WHOLE, SMALL)]
        for name, dense, whole, small in zip(inputs, *by_tiling, strict=True):
            if dense is None or whole is None or small is None:
                raise Violation(f"no gradient reaches {name}")
            for found in (whole, small):
                _require(found, dense, 1e-5, f"with {layout}, the gradient of {name} is wrong")


CHECKS: dict[str, Callable[[_Harness], None]] = {
    "causality": _check_causality,
    "tiling": _check_tiling,
    "cache": _check_cache,
    "padding": _check_padding,
    "state": _check_state,
    "precision": _check_precision,
    "far IDs": _check_far_ids,
    "gradients": _check_gradients,
}


def suited_patterns(encoding: Encoding, tables: dict[str, dict[str, Any]] = CHECKED_PATTERNS) -> dict[str, Pattern]:
    """Build those of the patterns under which an encoding can be used."""
    patterns = {name: PATTERNS.choose(table).build() for name, table in tables.items()}
    return {
        name: pattern
        for name, pattern in patterns.items()
        if not any(pattern_conflict(type(part), pattern) for part in encoding.parts())
    }


@torch.no_grad()
def contract_faults(encoding: Encoding, patterns: dict[str, Pattern], device: str = "cpu") -> Faults:
    """Run every check on an encoding or a weighting under each pattern."""
    faults = {}
    for name, check in CHECKS.items():
        reasons = {}
        for pattern_name, pattern in patterns.items():
            try:
                check(_Harness(encoding, pattern, device))
            except Exception as error:
                reasons[pattern_name] = reason_for(error)
        if reasons:
            faults[name] = f"{next(iter(reasons.values()))}; under {', '.join(reasons)}"
    return faults
