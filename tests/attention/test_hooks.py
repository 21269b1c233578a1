"""How a layer's hooks are called."""

import torch

import lengthgen as lg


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
