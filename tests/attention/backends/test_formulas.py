"""Every backend against the papers' formulas, for every encoding under every pattern."""

from copy import deepcopy

import pytest
import torch
from hypothesis import assume, given
from hypothesis import strategies as st

import lengthgen as lg
from lengthgen.attention.backends.tiled.tiles import Tiling
from lengthgen.checks.contract import CHECKED_PATTERNS, SMALL, WHOLE
from tests.support import formulas
from tests.support.attention import attend_with
from tests.support.encodings import build_case

NO_POSITIONS = lg.encoding("none", heads=4, head_dim=8)
WAYS = [{"backend": "dense"}, {"backend": "tiled", "tiling": WHOLE}, {"backend": "tiled", "tiling": SMALL}]


@pytest.mark.parametrize(
    ("case", "rule"),
    [(case, rule) for case in formulas.CASES for rule in CHECKED_PATTERNS if formulas.suits(case, rule)],
)
def test_outputs_and_gradients_equal_the_formula(case, rule):
    """A whole layer, from its input on, so that encodings which act there are tested too."""
    n, options, encoding = 23, formulas.CASES[case], build_case(case).double()
    x, extra = (torch.randn(size, dtype=torch.float64, requires_grad=True) for size in ((n, 32), (3, 4, n, 8)))
    projection, direction = torch.randn(32, 96).double() / 8, torch.randn(4, n, 8).double()
    leaves, pattern = [x, extra, *encoding.parameters()], lg.pattern(CHECKED_PATTERNS[rule])

    def project(hidden):
        return (hidden @ projection).view(n, 3, 4, 8).permute(1, 2, 0, 3) + extra

    layouts = [torch.arange(n), torch.arange(n) + (2000 if case == "learned" else 999_990)]
    if rule != "window with sinks":
        layouts += [torch.randint(1, 4, (n,)).cumsum(0), torch.randint(0, 7, (n,))]
    for ids in layouts:
        hidden = formulas.embedded(options, encoding, x, ids)
        wanted = formulas.attention(options, encoding, CHECKED_PATTERNS[rule], *project(hidden), ids=ids, hidden=hidden)
        wanted_gradients = torch.autograd.grad(wanted, leaves, direction)
        without_positions = formulas.attention(
            {"kind": "none"}, NO_POSITIONS, CHECKED_PATTERNS[rule], *project(x), ids=ids
        )
        assert torch.allclose(wanted, without_positions, atol=1e-5) == (case == "none")
        for way in WAYS:
            hidden = encoding.embed(x[None], ids[None, :, None])
            found = attend_with(*project(hidden)[:, None], encoding, pattern, ids[None], hidden=hidden, **way)[0]
            # A sinusoid's angle near a million is itself rounded by 1e-10.
            slack = 10 if case.startswith("sinusoidal") and ids.max() > 10**5 else 1
            torch.testing.assert_close(found, wanted, atol=1e-10 * slack, rtol=0)
            gradients = torch.autograd.grad(found, leaves, direction)
            torch.testing.assert_close(gradients, wanted_gradients, atol=1e-9 * slack, rtol=0)


@given(
    case=st.sampled_from(sorted(formulas.CASES)),
    rule=st.sampled_from(sorted(CHECKED_PATTERNS)),
    real=st.lists(st.lists(st.booleans(), min_size=14, max_size=14), min_size=1, max_size=3),
    queries=st.integers(1, 14),
    kv_heads=st.sampled_from([1, 2, 4]),
    rows=st.integers(1, 9),
    values=st.sampled_from([40, 2000]),  # too few to keep any mask, and enough
)
def test_any_padding_grouping_and_tiling(case, rule, real, queries, kv_heads, rows, values):
    assume(formulas.suits(case, rule))
    torch.manual_seed(rows)
    real, encoding = torch.tensor(real), build_case(case).double()
    q, hidden = torch.randn(len(real), 4, 14, 8).double(), torch.randn(len(real), 14, 32).double()
    k, v = torch.randn(2, len(real), kv_heads, 14, 8).double()
    for tensor in (q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), hidden):
        tensor[~real] = torch.nan
    tiling = Tiling(values=values, rows=rows, kept=0, gather_from=0)
    pattern = lg.pattern(CHECKED_PATTERNS[rule])
    arguments = (q[:, :, -queries:], k, v, encoding, pattern)
    found, dense = (
        attend_with(*arguments, padding=real, hidden=hidden, tiling=tiling, backend=name) for name in ("tiled", "dense")
    )
    torch.testing.assert_close(dense, found, atol=1e-10, rtol=0)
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


@pytest.mark.parametrize("case", ["cope", "stick-breaking", "path", "entmax"])
@pytest.mark.parametrize("shift", [0, 1.3], ids=["far keys are skipped", "low scores"])
def test_methods_that_read_whole_rows_on_a_longer_input(case, shift):
    q, k, v = (torch.randn(1, 4, 560, 8) + offset for offset in (shift, -shift, 0))
    encoding, hidden, exact = build_case(case), torch.randn(1, 560, 32), [x[0].double() for x in (q, k, v)]
    found = lg.attend(q[:, :, -300:], k.requires_grad_(), v, encoding, hidden=hidden)[0]
    wanted = formulas.attention(
        formulas.CASES[case],
        deepcopy(encoding).double(),
        {"kind": "causal"},
        exact[0],
        exact[1].requires_grad_(),
        exact[2],
        ids=torch.arange(560),
        hidden=hidden[0].double(),
    )[:, -300:]
    torch.testing.assert_close(found.double(), wanted, atol=1e-4, rtol=0)
    gradients = (
        torch.autograd.grad(out.square().sum(), x)[0].squeeze(0) for out, x in ((found, k), (wanted, exact[1]))
    )
    torch.testing.assert_close(*gradients, atol=1e-2, rtol=1e-3, check_dtype=False)


@pytest.mark.parametrize("way", WAYS, ids=str)
def test_an_encoding_that_takes_only_short_tiles(way):
    """At this scale, xPos takes queries that span 23 IDs at most."""
    options, rule = {"kind": "xpos", "scale_base": 1}, CHECKED_PATTERNS["window with sinks"]
    (q, k, v), xpos = torch.randn(3, 1, 4, 90, 8, dtype=torch.float64), lg.encoding(options, heads=4, head_dim=8)
    wanted = formulas.attention(options, xpos, rule, q[0], k[0], v[0], ids=torch.arange(90))
    torch.testing.assert_close(attend_with(q[:, :, 5:], k, v, xpos, lg.pattern(rule), **way)[0], wanted[:, 5:])
