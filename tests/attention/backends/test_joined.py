"""Regions go through the fused CPU kernel in both passes, and give the dense definition's gradients."""

from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.profiler import profile

import lengthgen as lg
from lengthgen.attention import backends
from lengthgen.checks.contract import SMALL, WHOLE
from lengthgen.pretrained.remaps import CappedPattern, DualChunkPattern, GroupedPattern
from tests.support.attention import attend_with

PATTERNS = [lg.pattern("window", size=5, sinks=2), CappedPattern(4), GroupedPattern(4, 3), DualChunkPattern(8, 2)]
ROPE = lg.encoding("rope", heads=4, head_dim=8)
RECOMPUTED, KEPT = replace(SMALL, values=100), replace(WHOLE, values=300)  # too few values to write scores out


@pytest.fixture(autouse=True)
def small_tiles(monkeypatch):
    monkeypatch.setattr(backends, "CPU_TILING", KEPT)


def inputs(queries=23, keys=23, groups=4, channels=8, dtype=torch.float64):
    shapes = (2, 4, queries, 8), (2, groups, keys, 8), (2, groups, keys, channels)
    return [torch.randn(shape, dtype=dtype, requires_grad=True) for shape in shapes]


@settings(max_examples=60, deadline=None, derandomize=True)
@given(
    pattern=st.sampled_from(PATTERNS),
    tiling=st.sampled_from([RECOMPUTED, KEPT]),
    sizes=st.tuples(st.integers(1, 20), st.integers(0, 20), st.sampled_from([1, 2, 4]), st.sampled_from([3, 8, 11])),
    padded=st.sampled_from([0, 0.2, 0.7]),
)
def test_gradients_equal_the_dense_ones(pattern, tiling, sizes, padded):
    queries, earlier, groups, channels = sizes
    given = inputs(queries, queries + earlier, groups, channels)
    real = torch.rand(2, queries + earlier) >= padded
    real[0, -1] = True
    direction = torch.randn(2, 4, queries, channels, dtype=torch.float64)
    found, wanted = (
        torch.autograd.grad(attend_with(*given, ROPE, pattern, padding=real, **way), given, direction)
        for way in ({"backend": "tiled", "tiling": tiling}, {"backend": "dense"})
    )
    assert wanted[2].any()
    torch.testing.assert_close(found, wanted)


@pytest.mark.parametrize("pattern", PATTERNS, ids=lambda pattern: type(pattern).__name__)
def test_neither_pass_writes_scores_out(pattern):
    with profile() as seen:
        lg.attend(*inputs(), ROPE, pattern).sum().backward()
    names = {event.name for event in seen.events()}
    assert "aten::_scaled_dot_product_flash_attention_for_cpu_backward" in names
    assert "aten::bmm" not in names


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_gradients_in_half_precision(dtype):
    given = inputs(dtype=dtype)
    exact = [x.detach().double().requires_grad_() for x in given]
    found = torch.autograd.grad(lg.attend(*given, ROPE, PATTERNS[2]).sum(), given)
    wanted = torch.autograd.grad(lg.attend(*exact, ROPE, PATTERNS[2], backend="dense").sum(), exact)
    for ours, theirs in zip(found, wanted, strict=True):
        assert (ours - theirs).norm() < 2 * torch.finfo(dtype).eps * theirs.norm()


@pytest.mark.filterwarnings("ignore:There is a performance drop")
@pytest.mark.parametrize("tiling", [RECOMPUTED, KEPT], ids=["recomputed", "kept"])
def test_a_second_derivative_and_batches_of_gradients(tiling):
    given, directions = inputs(), torch.randn(3, 2, 4, 23, 8, dtype=torch.float64)

    def derivatives(**way):
        def attend(*tensors):
            return attend_with(*tensors, ROPE, PATTERNS[1], **way)

        first = torch.autograd.grad(attend(*given).square().sum(), given, create_graph=True)
        found = [torch.autograd.grad(sum(x.square().sum() for x in first), given)]
        if tiling is KEPT:  # PyTorch's checkpoints refuse a batch
            found.append(torch.autograd.grad(attend(*given), given, directions, is_grads_batched=True))
        return found

    torch.testing.assert_close(derivatives(tiling=tiling), derivatives(backend="dense"))
