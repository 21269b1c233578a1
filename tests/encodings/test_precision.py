"""Known faults of position code in 16 bits and at far positions, each as a small case."""

import math

import pytest
import torch

import lengthgen as lg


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


def test_a_constant_forget_gate_is_alibi_after_200k_tokens():
    gate = lg.encoding("forgetting", heads=1, head_dim=4)
    torch.nn.init.zeros_(gate.gate.weight)
    torch.nn.init.constant_(gate.gate.bias, -math.log(math.expm1(0.5)))
    q, k, v = torch.randn(3, 1, 1, 200_000, 4)
    found = lg.attend(q[:, :, -4:], k, v, gate, hidden=q[0])
    wanted = lg.attend(q[:, :, -4:], k, v, lg.encoding("alibi", heads=1, head_dim=4, equal=1))
    torch.testing.assert_close(found, wanted, atol=1e-5, rtol=0)
