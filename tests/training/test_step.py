"""One training step."""

from dataclasses import replace

import pytest
import torch

from lengthgen.training.config import TrainConfig
from tests.support.trainers import short_documents, trainer_for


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


@pytest.mark.parametrize("table", [{}, {"task": {"kind": "copy", "one_length": True}}, {"model": {"layers": 1}}])
@pytest.mark.parametrize("parts", [2, 5])
@pytest.mark.parametrize("noise", ["dropout", "query_noise"])
def test_accumulating_gives_the_whole_batchs_gradient_under_noise(table, parts, noise):
    table = table | {"model": table.get("model", {}) | {noise: 0.3}}
    whole, split = (trainer_for(**table, train={"batch_size": 12, "accumulate": n}) for n in (1, parts))
    torch.testing.assert_close(whole.step(3), split.step(3))
    torch.testing.assert_close(*([weight.grad for weight in each.decoder.parameters()] for each in (whole, split)))


@pytest.mark.parametrize("share", [0.0, 0.3, 1.0])
def test_a_share_of_examples_is_hard_and_none_is_longer(share):
    trainer = trainer_for(task={"kind": "addition", "min_length": 20, "train_length": 20}, train={"hard_share": share})
    batches = [trainer.batch_at(step) for step in range(20)]
    answers = [
        "".join(trainer.task.spell(row[kept])) for b in batches for row, kept in zip(b.following, b.scored, strict=True)
    ]
    assert sum("0" * 8 in answer for answer in answers) / len(answers) == pytest.approx(share, abs=0.02)
    assert max(map(len, answers)) == 22


@pytest.mark.parametrize("bos", [True, False])
@pytest.mark.parametrize(
    "method",
    [
        {"encoding": "learned", "ids": "random-start", "model": {"convolution": 4}},
        {"encoding": ["rope", "forgetting"], "pattern": {"kind": "window", "size": 3, "sinks": 1}},
    ],
    ids=["convolution", "sinks"],
)
def test_packed_documents_fill_each_row_and_have_the_loss_of_rows_of_their_own(method, bos, tmp_path):
    task = short_documents(tmp_path) | {"pack": True, "bos": bos}
    trainer = trainer_for(task=task, folder=tmp_path, train={"batch_size": 12}, **method)
    packed = trainer.batch_at(0)
    assert (packed.tokens.shape, packed.real, bool(packed.scored.all())) == ((12, 20), None, True)
    numbers = packed.documents.unique()
    assert len(numbers) > 15
    corpus, alone = (tmp_path / "short.jsonl").read_text(), 0
    for own in (packed.documents == number for number in numbers):
        assert own.any(1).sum() == 1
        assert bytes(packed.following[own].tolist()).decode() in corpus
        assert (packed.tokens[own][0] == 256) == bos
        alone += trainer.loss(replace(packed.map(lambda x, own=own: x[own][None]), documents=None))
    torch.testing.assert_close(trainer.loss(packed), alone)
