"""Known faults of position code, each as a small case, and the edges of `attend`."""

import math

import formulas
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import lengthgen as lg
from lengthgen.attention import plan_and_attend
from lengthgen.attention.backends.tiled import kernels
from lengthgen.verify.contract import SMALL


def unit_scores(encoding, ids, dtype=torch.float32):
    """q = k = 1 in the first channel. The last query's raw scores, less its score on itself, which is 1."""
    n = len(ids)
    q = torch.zeros(1, 1, n, 8, dtype=dtype)
    q[..., 0] = 1
    v = torch.eye(n, 8, dtype=dtype)[None, None]
    weights = lg.attend(q, q, v, encoding, ids=torch.tensor([ids]), scale=1.0)[0, 0, -1, :n].double()
    return (weights.log() - weights[-1].log() + 1).tolist()


@pytest.mark.parametrize("autocast", [False, True])
def test_bf16_keeps_neighbouring_positions_apart(autocast):
    rope = lg.encoding("rope", heads=1, head_dim=8).to(torch.bfloat16)
    with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
        scores = unit_scores(rope, [256, 257], torch.float32 if autocast else torch.bfloat16)
    assert scores[0] == pytest.approx(0.5403, abs=0.01)


@pytest.mark.parametrize(("dtype", "error"), [(torch.float32, 1e-5), (torch.float16, 3e-3), (torch.bfloat16, 2e-2)])
def test_xpos_is_right_at_a_million(dtype, error):
    scores = unit_scores(lg.encoding("xpos", heads=1, head_dim=8), [0, 10**6 - 512, 10**6], dtype)
    assert scores == pytest.approx([0, -0.28481, 1], abs=error)


def test_xpos_refuses_ids_that_would_overflow():
    with pytest.raises(lg.InputError, match="IDs that rise"):
        unit_scores(lg.encoding("xpos", heads=1, head_dim=8), [10**6, 0])


def test_alibi_keeps_near_keys_in_bf16():
    q = torch.zeros(1, 1, 4096, 8, dtype=torch.bfloat16)
    v = q.clone()
    v[:, :, -1] = 1
    out = lg.attend(q, q, v, lg.encoding("alibi", heads=1, head_dim=8, equal=1))
    assert float(out[0, 0, -1, 0]) == pytest.approx(0.39347, abs=2e-3)


def test_sinks_stand_next_to_the_window():
    zero, cache = torch.zeros(1, 1, 1, 10), lg.Cache()
    encoding, pattern = lg.encoding("alibi", heads=1, head_dim=10, equal=0), lg.pattern("window", size=4, sinks=2)
    for token in torch.eye(10):
        weights = lg.attend(zero, zero, token.view_as(zero), encoding, pattern, cache=cache).flatten()
    assert weights.nonzero().flatten().tolist() == [0, 1, 6, 7, 8, 9]
    assert (weights[9] / weights[weights > 0]).log().tolist() == pytest.approx([5, 4, 3, 2, 1, 0], abs=1e-5)


def test_a_learned_bias_gets_its_gradient():
    t5 = lg.encoding("t5", heads=1, head_dim=1)
    torch.nn.init.zeros_(t5.table)
    out = lg.attend(torch.zeros(1, 1, 1, 1), torch.zeros(1, 1, 2, 1), torch.arange(2.0).view(1, 1, 2, 1), t5)
    out.sum().backward()
    assert out.item() == 0.5
    assert t5.table.grad[0, :3].tolist() == [0.25, -0.25, 0]


def test_a_constant_forget_gate_is_alibi_after_200k_tokens():
    gate = lg.encoding("forgetting", heads=1, head_dim=4)
    torch.nn.init.zeros_(gate.gate.weight)
    torch.nn.init.constant_(gate.gate.bias, -math.log(math.expm1(0.5)))
    q, k, v = torch.randn(3, 1, 1, 200_000, 4)
    found = lg.attend(q[:, :, -4:], k, v, gate, hidden=q[0])
    wanted = lg.attend(q[:, :, -4:], k, v, lg.encoding("alibi", heads=1, head_dim=4, equal=1))
    torch.testing.assert_close(found, wanted, atol=1e-5, rtol=0)


@pytest.mark.parametrize("case", ["rope", "xpos", "alibi", "sandwich"])
def test_the_end_of_a_million_real_tokens(case):
    options, rule = (
        formulas.CASES[case] | ({"scale_base": 512} if case == "xpos" else {}),
        {"kind": "window", "size": 8},
    )
    encoding = lg.encoding(options, heads=1, head_dim=4)
    q, k, v = torch.randn(3, 1, 1, 10**6, 4)
    found = lg.attend(q[:, :, -20_000:], k, v, encoding, lg.pattern(rule))[0, :, -8:]
    tail = (x[0, :, -16:].double() for x in (q, k, v))
    wanted = formulas.attention(options, encoding, rule, *tail, torch.arange(16), None)[:, -8:]
    torch.testing.assert_close(found.double(), wanted, atol=1e-5, rtol=0)


@pytest.mark.parametrize(
    ("rule", "most"), [({"kind": "window", "size": 8, "sinks": 2}, 10), ({"kind": "blockwise", "block": 4}, 8)]
)
def test_decoding_keeps_a_cache_of_constant_size(rule, most):
    cache, pattern, sizes = lg.Cache(), lg.pattern(rule), []
    with torch.no_grad():
        for _ in range(100):
            lg.attend(*torch.randn(3, 1, 2, 1, 4), pattern=pattern, cache=cache)
            sizes.append(len(cache))
    assert max(sizes) == most - 1  # the next token brings its own key


def test_gradients_flow_through_a_cache():
    q, k, v = (torch.randn(1, 2, 6, 4, requires_grad=True) for _ in range(3))
    cache, rope = lg.Cache(), lg.encoding("rope", heads=2, head_dim=4)
    stepped = torch.cat([lg.attend(*(x[:, :, i : i + 1] for x in (q, k, v)), rope, cache=cache) for i in range(6)], 2)
    wanted = torch.autograd.grad(lg.attend(q, k, v, rope).square().sum(), (q, k, v))
    torch.testing.assert_close(torch.autograd.grad(stepped.square().sum(), (q, k, v)), wanted)


def spy_on_keys(monkeypatch):
    """Counts the pairs that reach the fused kernel."""
    pairs, fused = [], kernels.fused

    def counting(q, k, *rest):
        pairs.append(q.shape[:3].numel() * k.shape[2])
        return fused(q, k, *rest)

    monkeypatch.setattr(kernels, "fused", counting)
    return pairs


def test_alibi_skips_far_keys_and_loses_nothing(monkeypatch):
    n, pairs = 1500, spy_on_keys(monkeypatch)
    q, k, v = torch.randn(3, 1, 2, n, 8)
    encoding, bias = lg.encoding("alibi", heads=2, head_dim=8, equal=0), torch.arange(n) - torch.arange(n)[:, None]

    def check():
        scores = (q.double() @ k.double().mT / 8**0.5 + bias).masked_fill(bias > 0, -math.inf)
        torch.testing.assert_close(
            lg.attend(q, k, v, encoding).double(), scores.softmax(-1) @ v.double(), atol=2e-3, rtol=0
        )

    check()
    assert sum(pairs) < 0.6 * n * n
    # A far key that matches strongly enough outweighs the steepest bias, and must not be skipped.
    q[0, 0, -1], k[0, 0, 0] = 25, 25
    check()
    torch.testing.assert_close(lg.attend(q, k, v, encoding)[0, 0, -1], v[0, 0, 0])


def test_what_the_backward_pass_skips_is_below_rounding():
    n = 700
    inputs, bias = torch.randn(3, 1, 2, n, 8), torch.arange(n) - torch.arange(n)[:, None]
    inputs[0, 0, 0, -1], inputs[1, 0, 0, 600] = 6, 6  # a far key whose match just outweighs its bias
    ours, dense = inputs.clone().requires_grad_(), inputs.double().requires_grad_()
    lg.attend(*ours, lg.encoding("alibi", heads=2, head_dim=8, equal=0)).square().sum().backward()
    scores = (dense[0] @ dense[1].mT / 8**0.5 + bias).masked_fill(bias > 0, -math.inf)
    (scores.softmax(-1) @ dense[2]).square().sum().backward()
    assert scores.softmax(-1)[0, 0, -1, 600] > 0.01
    torch.testing.assert_close(ours.grad.double(), dense.grad, atol=2e-4, rtol=0)


@pytest.mark.parametrize(
    "rule", [{"kind": "window", "size": 16}, {"kind": "blockwise", "block": 16}, {"kind": "id-window"}]
)
def test_bounded_patterns_do_linear_work(monkeypatch, rule):
    pairs, work = spy_on_keys(monkeypatch), []
    for n in (2000, 20_000):
        lg.attend(*torch.randn(3, 1, 1, n, 4), pattern=lg.pattern(rule), ids=torch.arange(n)[None] % (n // 3))
        work.append(sum(pairs))
        pairs.clear()
    assert work[1] < 10.5 * work[0]


@pytest.mark.parametrize("kind", ["t5", "kerple-log", "fire", "xpos", "alibi"])
def test_the_backward_pass_keeps_linear_memory(kind):
    encoding, kept = lg.encoding(kind, heads=2, head_dim=8), []
    for n in (100, 400):
        storages = {}

        def note(tensor, storages=storages):
            storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor

        q = torch.randn(1, 2, n, 8, requires_grad=True)
        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            out = plan_and_attend(q, q, q, encoding, tiling=SMALL)
        kept.append(sum(storages.values()))
        assert out.requires_grad
    assert kept[1] < (8 if kind == "alibi" else 4.5) * kept[0]


@given(
    ids=st.integers(1, 3).flatmap(
        lambda levels: st.lists(st.tuples(*[st.integers(0, 5)] * levels), min_size=2, max_size=30)
    ),
    stretch=st.sampled_from([1, 10**9]),
    behind=st.integers(0, 2),
    ahead=st.integers(0, 2),
    sinks=st.integers(0, 3),
)
def test_gathering_by_id_equals_the_dense_mask(ids, stretch, behind, ahead, sinks):
    ids = torch.tensor(ids)
    ids = ids + (ids > 2) * stretch
    rule = {"kind": "id-window", "behind": behind, "ahead": ahead, "sinks": sinks}
    q, k, v = torch.randn(3, 1, 2, len(ids), 4, generator=torch.Generator().manual_seed(0))
    wanted = torch.nn.functional.scaled_dot_product_attention(q, k, v, formulas.mask(rule, ids))

    def attend(part, cache):
        some = (x[:, :, part] for x in (q, k, v))
        return plan_and_attend(*some, None, lg.pattern(rule), ids[None, part], cache=cache, tiling=SMALL)

    torch.testing.assert_close(attend(slice(None), None), wanted)
    cache = lg.Cache()
    torch.testing.assert_close(torch.cat([attend(slice(i, i + 1), cache) for i in range(len(ids))], 2), wanted)


def test_a_length_dependent_scaling_needs_the_cache_to_know_the_length():
    rope = lg.encoding("rope", heads=1, head_dim=4, scaling={"kind": "dynamic", "train_length": 4})
    with pytest.raises(lg.InputError, match=r"Cache\(length"):
        lg.attend(*torch.randn(3, 1, 1, 2, 4), rope, cache=lg.Cache())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"q": torch.zeros(1, 2, 9, 4)}, "more queries than keys"),
        ({"q": torch.zeros(2, 5, 4)}, "batch, heads, tokens"),
        ({"q": torch.zeros(1, 3, 5, 4)}, "multiple of the key heads"),
        ({"v": torch.zeros(1, 2, 5, 4).double()}, "dtype"),
        ({"ids": torch.zeros(1, 4, dtype=torch.long)}, "key tokens"),
        ({"ids": torch.zeros(1, 5)}, "integers"),
        ({"padding": torch.zeros(1, 5)}, "booleans"),
        ({"encoding": "rope"}, "lengthgen.encoding"),
        ({"encoding": lg.encoding("alibi", heads=3, head_dim=4)}, "built for 3 heads"),
        ({"encoding": lg.encoding("forgetting", heads=2, head_dim=4)}, "pass hidden"),
        ({"encoding": lg.encoding("rope", heads=2, head_dim=4), "ids": torch.zeros(1, 5, 2).long()}, "2 levels"),
    ],
)
def test_wrong_arguments_are_explained(change, message):
    with pytest.raises(lg.InputError, match=message):
        lg.attend(**dict.fromkeys("qkv", torch.zeros(1, 2, 5, 4)) | change)


def test_a_cache_refuses_another_sequence():
    cache = lg.Cache()
    lg.attend(*torch.randn(3, 1, 2, 3, 4), cache=cache)
    with pytest.raises(lg.InputError, match="new Cache"):
        lg.attend(*torch.randn(3, 2, 2, 1, 4), cache=cache)
