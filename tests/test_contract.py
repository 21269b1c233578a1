"""Every encoding under every pattern."""

import formulas
import pytest
import torch
from conftest import EXAMPLES, command
from hypothesis import given
from hypothesis import strategies as st

import lengthgen as lg
from lengthgen.attention import plan_and_attend
from lengthgen.attention.backends.tiled.tiles import Tiling
from lengthgen.encodings import ENCODINGS
from lengthgen.encodings.rope_scaling import SCALINGS
from lengthgen.patterns import PATTERNS
from lengthgen.verify.contract import CHECKED_PATTERNS, SMALL, WHOLE, run_contract

DEVICES = ["cpu", *["cuda"] * torch.cuda.is_available()]


def build(case):
    encoding = lg.encoding(formulas.CASES[case], heads=4, head_dim=8)
    with torch.no_grad():
        for name, weight in encoding.named_parameters():
            if name.endswith(("r1", "r2")):
                weight.clamp_(0.05, 1.2)
            elif not weight.any():  # a table of zeros would test nothing
                weight.normal_(std=0.1)
    return encoding


def test_the_cases_cover_every_kind():
    entries = [case for case in formulas.CASES.values() if isinstance(case, dict)]
    assert {entry["kind"] for entry in entries} == set(ENCODINGS.kinds)
    assert {entry["scaling"]["kind"] for entry in entries if "scaling" in entry} == set(SCALINGS.kinds)
    assert {rule["kind"] for rule in CHECKED_PATTERNS.values()} == set(PATTERNS.kinds)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("case", formulas.CASES)
def test_the_contract_holds(case, device):
    assert [finding for finding in run_contract(build(case), device) if finding.fault] == []


@pytest.mark.parametrize("rule", CHECKED_PATTERNS)
@pytest.mark.parametrize("case", formulas.CASES)
def test_outputs_and_gradients_equal_the_formula(case, rule):
    n, options, encoding = 23, formulas.CASES[case], build(case).double()
    q, k, v = (torch.randn(1, 4, n, 8, dtype=torch.float64, requires_grad=True) for _ in range(3))
    hidden = torch.randn(1, n, 32, dtype=torch.float64, requires_grad=True)
    leaves, direction = [q, k, v, hidden, *encoding.parameters()], torch.randn(4, n, 8, dtype=torch.float64)
    layouts = [torch.arange(n), torch.arange(n) + 999_990]
    if rule != "window with sinks":
        layouts += [torch.randint(1, 4, (n,)).cumsum(0), torch.randint(0, 7, (n,))]
    for ids in layouts:
        wanted = formulas.attention(options, encoding, CHECKED_PATTERNS[rule], q[0], k[0], v[0], ids, hidden[0])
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
    real, encoding = torch.tensor(real), build(case).double()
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
                formulas.CASES[case], encoding, CHECKED_PATTERNS[rule], *alone, ids, hidden[row, keep]
            )
        torch.testing.assert_close(found[row], wanted[:, -queries:], atol=1e-10, rtol=0)


@pytest.mark.parametrize("case", ["none", "rope", "xpos", "alibi", "sandwich", "kerple-log", "fire"])
@pytest.mark.parametrize("rule", [{"kind": "causal"}, {"kind": "window", "size": 70, "sinks": 3}])
def test_the_default_tiling_on_a_longer_input(case, rule):
    q, k, v = torch.randn(3, 1, 4, 600, 8)
    encoding = build(case)
    found = lg.attend(q, k, v, encoding, lg.pattern(rule))[0]
    exact = (x[0].double() for x in (q, k, v))
    wanted = formulas.attention(formulas.CASES[case], encoding.double(), rule, *exact, torch.arange(600), None)
    torch.testing.assert_close(found.double(), wanted, atol=1e-5, rtol=0)


FAULTY = """
import torch
import lengthgen as lg

class Leak(lg.Encoding):
    def transform(self, q, k, tile):
        return q, k / k.norm(dim=-1, keepdim=True).mean(2, keepdim=True)

class CacheFault(lg.Encoding):
    def embed(self, x, ids):  # counts from the start of the call, not of the sequence
        return x + torch.arange(x.shape[1]).sin()[:, None].to(x.dtype)

class Stateful(lg.Encoding):
    longest = 1
    def bias(self, distance):
        self.longest = max(self.longest, int(distance.max()))
        return -distance / self.longest

class Coarse(lg.Encoding):
    def pair_bias(self, tile):
        at_q, at_k = tile.queries.id.float() * 0.3, tile.keys.id.float() * 0.3
        return (at_q[:, None, :, None] - at_k[:, None, None, :]).cos()

class Detached(lg.Encoding):
    def __init__(self, config, shape):
        super().__init__(config, shape)
        self.rate = torch.nn.Parameter(torch.ones(()))
    def bias(self, distance):
        return -self.rate.detach() * distance
"""


@pytest.mark.parametrize(
    ("name", "failed", "passed"),
    [
        ("Leak", "causality", "state"),
        ("CacheFault", "cache", "causality"),
        ("Stateful", "state", "precision"),
        ("Coarse", "far IDs", "cache"),
        ("Detached", "gradients", "cache"),
    ],
)
def test_check_catches_faults(tmp_path, name, failed, passed):
    (tmp_path / "faulty.py").write_text(FAULTY)
    code, out, _ = command("check", f"{tmp_path}/faulty.py:{name}")
    rows = {line.split("  ")[0]: line for line in out.splitlines()}
    assert code == 1
    assert "FAILED" in rows[failed]
    assert "FAILED" not in rows[passed]


def test_check_passes_the_example():
    code, out, _ = command("check", f"{EXAMPLES}/my_encoding.py:Decay", "rate=0.3")
    assert (code, out.count(" ok ")) == (0, 8)


def test_rescoring_runs_in_list_order():
    class Cap(lg.Encoding):
        def rescore(self, scores, tile):
            return scores.tanh()

    q, k, v = torch.randn(3, 1, 4, 9, 8)
    t = torch.arange(9)[:, None] - torch.arange(9)
    products, bias = q @ k.mT / 8**0.5, -t / 2
    slope = {"kind": "alibi", "equal": 1}
    for order, scores in (([Cap, slope], products.tanh() + bias), ([slope, Cap], (products + bias).tanh())):
        wanted = scores.masked_fill(t < 0, -torch.inf).softmax(-1) @ v
        torch.testing.assert_close(lg.attend(q, k, v, lg.encoding(order, heads=4, head_dim=8)), wanted)
