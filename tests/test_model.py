"""The decoder and one training step."""

from copy import deepcopy
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.nn import functional

from lengthgen.devices import seeded
from lengthgen.evaluation import DecoderPredictor, predictor
from lengthgen.evaluation.decoding import decode
from lengthgen.runs.spec import TrainingSpec
from lengthgen.tasks import Size
from lengthgen.training.config import TrainConfig
from lengthgen.training.step import Trainer


def trainer_for(init_seed=0, data_seed=0, **table):
    table = {"task": "addition", **table, "model": {"width": 16, "heads": 2, **table.get("model", {})}}
    setup = TrainingSpec.read(table, Path())
    task = setup.task.build()
    setup = setup.settle(task.footprint(None), task.footprint(Size(30)))
    with seeded(init_seed):
        return Trainer(setup.build(task.vocabulary), task, setup.ids.build(), setup.train, init_seed, data_seed)


METHODS = [
    {"encoding": "learned", "ids": "coupled", "model": {"layers": 1}},
    {"encoding": ["rope", "t5"], "model": {"norm_at": "both", "qk_norm": True}},
    {"encoding": "fire", "ids": "randomized", "model": {"norm": "layer", "bias": True, "activation": "gelu"}},
    {"encoding": "forgetting", "pattern": {"kind": "window", "size": 5, "sinks": 1}},
    {
        "encoding": "offset-table",
        "ids": "coupled",
        "pattern": "id-window",
        "task": {"kind": "minesweeper", "train_length": 3},
    },
]


@pytest.mark.parametrize("accumulate", [1, 3])
@pytest.mark.parametrize("method", METHODS, ids=lambda method: str(method["encoding"]))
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


def test_init_seed_and_data_seed_are_independent():
    base, other_init, other_data = (trainer_for(*seeds, ids="coupled") for seeds in ((0, 0), (1, 0), (0, 1)))
    assert torch.equal(base.batch_at(3).tokens, other_init.batch_at(3).tokens)
    assert torch.equal(base.batch_at(3).ids, other_init.batch_at(3).ids)
    assert not torch.equal(base.decoder.head.weight, other_init.decoder.head.weight)
    assert torch.equal(base.decoder.head.weight, other_data.decoder.head.weight)
    assert not torch.equal(base.batch_at(3).tokens, other_data.batch_at(3).tokens)


def test_methods_with_one_seed_share_examples_and_other_weights():
    a, b = trainer_for(encoding="rope"), trainer_for(encoding="fire", ids="randomized")
    assert torch.equal(a.batch_at(5).tokens, b.batch_at(5).tokens)
    assert torch.equal(a.decoder.head.weight, b.decoder.head.weight)


def test_training_leaves_global_random_state_alone():
    before = torch.get_rng_state()
    trainer_for(model={"dropout": 0.5}).step(0)
    assert torch.equal(before, torch.get_rng_state())


def test_a_finite_pool_repeats_its_batches():
    trainer = trainer_for(train={"batch_size": 4, "examples": 20})
    epochs = [[str(trainer.batch_at(5 * epoch + step).tokens.tolist()) for step in range(5)] for epoch in (0, 1)]
    assert len(set(epochs[0])) == 5
    assert sorted(epochs[0]) == sorted(epochs[1])
    assert epochs[0] != epochs[1]


def test_the_learning_rate_warms_up_and_falls_to_a_tenth():
    config = TrainConfig(steps=1001, warmup=10, learning_rate=1.0)
    assert [config.rate_at(step) for step in (0, 9, 10, 505, 1000)] == pytest.approx([0.1, 1, 1, 0.55, 0.1])


def test_bf16_autocast_trains():
    losses = [float(trainer_for(encoding="xpos", train={"precision": kind}).step(0)) for kind in ("fp32", "bf16")]
    assert losses[0] != losses[1]
    assert losses[0] == pytest.approx(losses[1], abs=0.05)


@pytest.mark.parametrize("method", METHODS, ids=lambda method: str(method["encoding"]))
def test_decoding_and_scoring_in_pieces_equal_a_full_pass(method, monkeypatch):
    trainer = trainer_for(**method)
    with torch.no_grad():
        trainer.decoder.head.weight[0] = 0  # EOS would end the comparison early
    model = DecoderPredictor(trainer.decoder.eval(), trainer.scheme)
    frame = trainer.task.test_batch(np.random.default_rng(0), 1, Size(6), False)
    whole = model.predict(frame, np.random.default_rng(0))
    monkeypatch.setattr(predictor, "_PIECE", 4)
    np.testing.assert_allclose(model.predict(frame, np.random.default_rng(0)).loss, whole.loss, atol=1e-5)

    written, start = decode(model, frame), int(frame.target[0].argmax())
    frame.tokens[0, start : start + len(written)] = written
    guesses = model.predict(frame, np.random.default_rng(0)).guess[0, start - 1 :]
    assert guesses[: len(written)].tolist() == written.tolist()
