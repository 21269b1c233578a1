"""Which backend serves a call."""

import pytest
import torch

import lengthgen as lg
from lengthgen.attention import backends
from tests.support.attention import attend_with


def test_a_backend_that_cannot_serve_says_why():
    q = torch.zeros(()).expand(1, 2, 20_000, 4)
    with pytest.raises(lg.InputError, match=r'"dense" backend cannot serve this call: .* 800,000,000 scores'):
        attend_with(q, q, q, backend="dense")


def test_auto_takes_the_first_backend_that_serves(monkeypatch):
    class Sevens:
        def suits(self, q, hooks, plan):
            return True

        def refusal(self, q, k, v, hooks, plan):
            return "it knows no encodings" if hooks.parts else None

        def attend(self, q, k, v, hooks, plan):
            return torch.full_like(q, 7)

    usual = backends.backends_for(torch.device("cpu"))
    monkeypatch.setattr(backends, "backends_for", lambda *_: {"sevens": Sevens()} | usual)
    q = torch.ones(1, 2, 3, 4)
    assert lg.attend(q, q, q).unique().tolist() == [7]
    torch.testing.assert_close(lg.attend(q, q, q, lg.encoding("alibi", heads=2, head_dim=4)), q)
