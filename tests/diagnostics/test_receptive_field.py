"""The receptive field, on cases with known answers."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from lengthgen.diagnostics.diagnosis import diagnose
from lengthgen.evaluation import DecoderPredictor
from lengthgen.tasks import Size
from tests.support.trainers import trainer_for


def test_the_field_is_the_fewest_tokens_that_hold_over_the_share():
    found = replace(diagnose(*specimen(encoding="rope")), cumulative_gradient=np.array([0.5, 0.75, 0.995, 1.0]))
    assert [found.field(share) for share in (0.5, 0.9, 0.99)] == [2, 3, 3]


def specimen(count=3, **method):
    trainer = trainer_for(**method)
    sequences = trainer.task.test_batch(np.random.default_rng(0), count, Size(8), False)
    return DecoderPredictor(trainer.decoder.eval(), trainer.scheme), sequences


@pytest.mark.parametrize(
    ("sizes", "pattern", "field"),
    [
        ({"layers": 2}, {"kind": "window", "size": 4}, 7),
        ({"layers": 1, "loops": 3}, {"kind": "window", "size": 5}, 13),
        ({"layers": 3}, {"kind": "window", "size": 5}, 13),
        ({"layers": 2}, {"kind": "blockwise", "block": 5}, 13),
        ({"layers": 2, "convolution": 3}, {"kind": "window", "size": 4}, 15),
        ({"layers": 1, "convolution": True}, {"kind": "blockwise", "block": 5}, 16),
    ],
)
def test_the_gradient_is_exactly_zero_beyond_the_theoretical_field(sizes, pattern, field):
    model, sequences = specimen(encoding="rope", pattern=pattern, model=sizes)
    norms = model.input_gradient_norms(sequences, np.random.default_rng(0))
    assert (norms[:, :-field] == 0).all()
    assert (norms[:, -field:] > 0).all()
    found = diagnose(model, sequences)
    assert found.theoretical_field == field >= found.receptive_field
    assert f"only the last {field} tokens" in found.reading(10)


def test_gradient_shares_follow_the_definition():
    model, sequences = specimen(encoding="alibi")
    decoder, shares = model.decoder, []
    for row in range(3):
        batch = model.batch(sequences[row : row + 1], None)
        x = decoder.embed(batch.tokens, batch.ids).detach().requires_grad_()
        torch.nn.functional.cross_entropy(
            decoder.head(decoder.features(x, batch.ids))[-1], batch.following[0, -1]
        ).backward()
        shares.append(x.grad[0].norm(dim=-1) / x.grad[0].norm(dim=-1).sum())
    wanted, found = torch.stack(shares).mean(0), diagnose(model, sequences)
    np.testing.assert_allclose(found.cumulative_gradient, wanted.flip(0).cumsum(0), atol=1e-5)
    assert found.first_token_share == pytest.approx(float(wanted[0]), abs=1e-5)
