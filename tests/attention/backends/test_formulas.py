"""Every backend against the papers' formulas, for every encoding under every pattern."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import lengthgen as lg
from lengthgen.attention import plan_and_attend
from lengthgen.attention.backends.tiled.tiles import Tiling
from lengthgen.verify.contract import CHECKED_PATTERNS, SMALL, WHOLE
from tests.support import formulas
from tests.support.encodings import build_case


@pytest.mark.parametrize("rule", CHECKED_PATTERNS)
@pytest.mark.parametrize("case", formulas.CASES)
def test_outputs_and_gradients_equal_the_formula(case, rule):
    n, options, encoding = 23, formulas.CASES[case], build_case(case).double()
    q, k, v = (torch.randn(1, 4, n, 8, dtype=torch.float64, requires_grad=True) for _ in range(3))
    hidden = torch.randn(1, n, 32, dtype=torch.float64, requires_grad=True)
    leaves, direction = [q, k, v, hidden, *encoding.parameters()], torch.randn(4, n, 8, dtype=torch.float64)
    layouts = [torch.arange(n), torch.arange(n) + 999_990]
    if rule != "window with sinks":
        layouts += [torch.randint(1, 4, (n,)).cumsum(0), torch.randint(0, 7, (n,))]
    for ids in layouts:
        wanted = formulas.attention(
            options, encoding, CHECKED_PATTERNS[rule], q[0], k[0], v[0], ids=ids, hidden=hidden[0]
        )
        wanted_gradients = torch.autograd.grad(wanted, leaves, direction, materialize_grads=True)
        for tiling in (WHOLE, SMALL):
            pattern = lg.pattern(CHECKED_PATTERNS[rule])
            found = plan_and_attend(q, k, v, encoding, pattern, ids[None], hidden=hidden, tiling=tiling)[0]
            torch.testing.assert_close(found, wanted, atol=1e-10, rtol=0)
            gradients = torch.autograd.grad(found, leaves, direction, materialize_grads=True)
            torch.testing.assert_close(gradients, wanted_gradients, atol=1e-9, rtol=0)


@given(
    case=st.sampled_from(sorted(formulas.CASES)),
    rule=st.sampled_from(sorted(CHECKED_PATTERNS)),
    real=st.lists(st.lists(st.booleans(), min_size=14, max_size=14), min_size=1, max_size=3),
    queries=st.integers(1, 14),
    kv_heads=st.sampled_from([1, 2, 4]),
    rows=st.integers(1, 9),
)
def test_any_padding_grouping_and_tiling(case, rule, real, queries, kv_heads, rows):
    torch.manual_seed(rows)
    real, encoding = torch.tensor(real), build_case(case).double()
    q, hidden = torch.randn(len(real), 4, 14, 8).double(), torch.randn(len(real), 14, 32).double()
    k, v = torch.randn(2, len(real), kv_heads, 14, 8).double()
    for tensor in (q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), hidden):
        tensor[~real] = torch.nan
    tiling = Tiling(values=2000, rows=rows, kept=0, gather_from=0)
    pattern = lg.pattern(CHECKED_PATTERNS[rule])
    found = plan_and_attend(q[:, :, -queries:], k, v, encoding, pattern, padding=real, hidden=hidden, tiling=tiling)
    for row, keep in enumerate(real):
        wanted = torch.zeros(4, 14, 8, dtype=torch.float64)
        if keep.any():
            alone = (x[row][:, keep].repeat_interleave(4 // x.shape[1], 0) for x in (q, k, v))
            ids = torch.arange(int(keep.sum()))
            wanted[:, keep] = formulas.attention(
                formulas.CASES[case], encoding, CHECKED_PATTERNS[rule], *alone, ids=ids, hidden=hidden[row, keep]
            )
        torch.testing.assert_close(found[row], wanted[:, -queries:], atol=1e-10, rtol=0)


@pytest.mark.parametrize("case", ["none", "rope", "xpos", "alibi", "sandwich", "kerple-log", "fire"])
@pytest.mark.parametrize("rule", [{"kind": "causal"}, {"kind": "window", "size": 70, "sinks": 3}])
def test_the_default_tiling_on_a_longer_input(case, rule):
    q, k, v = torch.randn(3, 1, 4, 600, 8)
    encoding = build_case(case)
    found = lg.attend(q, k, v, encoding, lg.pattern(rule))[0]
    exact = (x[0].double() for x in (q, k, v))
    wanted = formulas.attention(formulas.CASES[case], encoding.double(), rule, *exact, ids=torch.arange(600))
    torch.testing.assert_close(found.double(), wanted, atol=1e-5, rtol=0)
