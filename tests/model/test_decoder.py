"""The decoder, against its plain definition."""

from copy import deepcopy

import pytest
import torch
from torch.nn import functional

from tests.support.trainers import VARIED_METHODS, trainer_for


@pytest.mark.parametrize("accumulate", [1, 3])
@pytest.mark.parametrize("method", VARIED_METHODS, ids=lambda method: str(method["encoding"]))
def test_shortcuts_leave_loss_and_gradients_unchanged(method, accumulate):
    trainer = trainer_for(**method, train={"batch_size": 7, "accumulate": accumulate})
    plain, batch = deepcopy(trainer.decoder), trainer.batch_at(0)
    assert batch.real is not None
    # Every token goes through every layer, with the padding treated as ordinary later tokens.
    wanted = functional.cross_entropy(plain(batch.tokens, batch.ids)[batch.scored], batch.following[batch.scored])
    wanted.backward()
    torch.testing.assert_close(trainer.backward(batch), wanted.detach())
    for (name, weight), reference in zip(trainer.decoder.named_parameters(), plain.parameters(), strict=True):
        torch.testing.assert_close(weight.grad, reference.grad, atol=2e-5, rtol=1e-4, msg=name)


def test_the_coupling_papers_block_written_out():
    model = {"layers": 1, "norm_at": "both", "scale_scores": False, "embedding_std": 1.0}
    trainer = trainer_for(encoding="learned", ids="coupled", model=model, train={"batch_size": 1})
    batch, w = trainer.batch_at(0), trainer.decoder.state_dict()

    def norm(x):
        return x / (x.square().mean(-1, keepdim=True) + 1e-6).sqrt()

    def layer(name, x):
        return x @ w[f"blocks.0.{name}.weight"].T

    x = w["tokens.weight"][batch.tokens[0]] + w["positions.by_learned.0.table"][0, batch.ids[0, :, 0]]
    q, k, v = (layer(name, norm(x)).view(-1, 2, 8).transpose(0, 1) for name in ("query", "key", "value"))
    weights = (q @ k.mT + torch.full((len(x), len(x)), -torch.inf).triu(1)).softmax(-1)
    x = norm(x + layer("output", (weights @ v).transpose(0, 1).flatten(1)))
    x = norm(x + layer("down", functional.gelu(layer("up", norm(x))) * layer("gate", norm(x))))
    torch.testing.assert_close(trainer.decoder(batch.tokens, batch.ids)[0], norm(x) @ w["head.weight"].T)
    assert float(w["blocks.0.query.weight"].std()) == pytest.approx((16 * 8) ** -0.5, rel=0.15)
