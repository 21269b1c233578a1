"""The ID schemes."""

import numpy as np

from lengthgen.ids import IDS
from lengthgen.tasks import Size
from tests.support.tasks import make_task


def assigned(options, task, sequences, training, seed=0):
    scheme = IDS.choose(options).build()
    scheme.config = scheme.settle(task.footprint(None), task.footprint(Size(20)))
    return sequences.batch(scheme, np.random.default_rng(seed), training)


def test_coupled_training_reaches_every_row_and_keeps_offsets():
    task = make_task("addition")
    sequences = task.training_batch(np.random.default_rng(0), 500)
    moved, lowest = (assigned("coupled", task, sequences, training).ids[..., 0] for training in (True, False))
    assert moved.unique().tolist() == list(range(23))
    assert ((moved == 0) == (lowest == 0)).all()
    assert all(len((a - b)[b > 0].unique()) == 1 for a, b in zip(moved, lowest, strict=True))


def test_random_start_and_randomized_ids():
    task = make_task("copy")
    sequences = task.training_batch(np.random.default_rng(0), 500)
    batch = assigned("random-start", task, sequences, True)
    assert batch.ids[batch.real].unique().tolist() == list(range(42))
    assert (batch.ids[..., 0].diff()[batch.real[:, 1:]] == 1).all()
    assert assigned("random-start", task, sequences, False).ids[0, :3, 0].tolist() == [0, 1, 2]
    draws = [assigned({"kind": "randomized", "max_id": 99}, task, sequences, False, seed).ids for seed in (0, 1)]
    assert all(len(ids) == 1 and (ids.flatten().diff() > 0).all() and ids.max() <= 99 for ids in draws)
    assert (draws[0] != draws[1]).any()


def test_abacus_ids():
    task = make_task("addition", zero_pad=False, reverse="all")
    example = task.pose("653+49")
    assert assigned("abacus", task, example, False).ids.flatten().tolist() == [0, 1, 2, 3, 0, 1, 2, 0, 1, 2, 3]
    firsts = {
        int(assigned({"kind": "abacus", "max_offset": 3}, task, example, True, seed).ids[0, 1]) for seed in range(40)
    }
    assert firsts == {1, 2, 3, 4}
