"""The step with static shapes: alone, stacked and compiled."""

import threading
from contextlib import closing

import pytest
import torch

from lengthgen.training.loop import step_for
from lengthgen.training.static_step import StaticStep
from tests.support.simulated_gpu import GPU
from tests.support.trainers import VARIED_METHODS, gradients, short_documents, trainer_for

NOISE = {"dropout": 0.2, "query_noise": 0.5}
METHODS = [
    *VARIED_METHODS,
    {"encoding": "xpos", "ids": "randomized", "model": NOISE, "train": {"accumulate": 2}},
    {"encoding": "sinusoidal", "ids": "random-start", "model": {"tie_head": True, "convolution": 2, **NOISE}},
    {"encoding": {"kind": "rope", "scaling": {"kind": "dynamic", "train_length": 8}}, "task": {"kind": "copy"}},
    {"encoding": ["sandwich", "log-n"], "pattern": "blockwise", "task": {"kind": "addition", "spaces": 0.3}},
    {"encoding": "kerple-log", "ids": "randomized", "task": {"kind": "addition", "one_length": True}},
    {"encoding": "alibi", "task": "text"},
    {"encoding": "rope", "task": "packed text", "model": {"convolution": 3}},
    {"encoding": "t5", "task": "packed text", "ids": "random-start", "train": {"accumulate": 3}},
    {"encoding": "rope", "task": "packed text", "train": {"curriculum": 5}},
]


def name(table):
    return " ".join(str(table[key]) for key in ("encoding", "task") if key in table)


def trainers(table, seeds, folder, device="cpu", **train):
    if table.get("task") in ("text", "packed text"):
        table = table | {"task": short_documents(folder) | {"pack": table["task"] != "text"}}
    table = table | {"train": {"batch_size": 6, "steps": 4} | table.get("train", {}) | train}
    return [trainer_for(seed, seed + 5, folder=folder, device=device, **table) for seed in seeds]


def compare_with_steps_alone(alone, together, tolerance=1e-5):
    with closing(StaticStep(together)) as step:
        for count in range(2):
            steps = [count + 7 * place for place in range(len(alone))]  # the runs of a stack need not stand at one step
            found = step(steps)
            for ours, theirs, at, loss in zip(together, alone, steps, found, strict=True):
                close = {"atol": tolerance, "rtol": 100 * tolerance, "check_device": False}
                torch.testing.assert_close(loss, theirs.step(at), **close)
                torch.testing.assert_close(gradients(ours), gradients(theirs), **close)
                ours.decoder.load_state_dict(theirs.decoder.state_dict())  # Adam turns rounding into whole steps


@pytest.mark.parametrize("seeds", [[0], [0, 1, 2]], ids=["alone", "stacked"])
@pytest.mark.parametrize("table", METHODS, ids=name)
def test_each_run_gets_the_loss_and_the_gradient_of_its_own_step(table, seeds, tmp_path):
    compare_with_steps_alone(trainers(table, seeds, tmp_path), trainers(table, seeds, tmp_path))


@pytest.mark.parametrize("table", METHODS[:4], ids=name)
def test_a_run_that_is_not_finite_leaves_the_others_as_they_were(table, tmp_path):
    sound, spoiled = (trainers(table, [0, 1, 2], tmp_path) for _ in range(2))
    for weight in spoiled[1].decoder.parameters():
        weight.detach().fill_(torch.nan)
    for stack in (sound, spoiled):
        with closing(StaticStep(stack)) as step:
            losses = [step([count] * 3) for count in range(2)][-1]
    assert [bool(loss.isfinite()) for loss in losses] == [True, False, True]
    for place in (0, 2):
        torch.testing.assert_close(
            spoiled[place].decoder.state_dict(), sound[place].decoder.state_dict(), atol=0, rtol=0
        )


def test_the_next_batch_is_made_ahead_by_another_thread(tmp_path):
    (trainer,), made = trainers({}, [0], tmp_path), []
    draw, second = trainer.batch_at, threading.Event()

    def batch_at(step):
        made.append((step, threading.current_thread() is threading.main_thread()))
        if step == 1:
            second.set()
        return draw(step)

    trainer.batch_at = batch_at
    with closing(StaticStep([trainer])) as step:
        step([0])
        assert second.wait(30)
        step([1])
    assert made[:2] == [(0, False), (1, False)]
    assert [number for number, _ in made].count(1) == 1


@pytest.mark.parametrize("table", METHODS, ids=name)
def test_on_a_simulated_gpu_every_step_does_the_same_work_and_never_waits(table, tmp_path, gpus):
    seeds = [0, 1] if METHODS.index(table) % 2 else [0]
    steps = []
    with step_for(trainers(table, seeds, tmp_path, str(GPU))) as step:
        step([0] * len(seeds))  # FlexAttention checks itself, and the optimizer makes its state
        for count in range(1, 4):
            with gpus.watching() as seen:
                step([count] * len(seeds))
            steps.append(seen)
    assert [each.waits for each in steps] == [[]] * 3
    assert len(steps[0].work) > 100
    assert steps[0].work == steps[1].work == steps[2].work


@pytest.mark.parametrize("table", [METHODS[n] for n in (0, 1, 6, len(VARIED_METHODS), -1)], ids=name)
def test_a_compiled_step_is_one_graph_for_all_batches(table, tmp_path, monkeypatch):
    graphs, compile_with = [], torch.compile

    def counting(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    torch.compiler.reset()
    monkeypatch.setattr(torch, "compile", lambda *given, **options: compile_with(*given, **options, backend=counting))
    table = table | {"model": table.get("model", {}) | {"layers": len(table.get("per_layer", [{}]))}}
    seeds = [0, 1] if "train" not in table else [0]
    compare_with_steps_alone(trainers(table, seeds, tmp_path), trainers(table, seeds, tmp_path, compile=True))
    assert len(graphs) == 1


@pytest.mark.gpu
@pytest.mark.filterwarnings("error:FlexAttention is not used")
@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("table", METHODS, ids=name)
def test_on_a_gpu(table, compiled, tmp_path):
    table = table | {"model": table.get("model", {}) | dict.fromkeys(NOISE, 0)}  # a GPU draws other random numbers
    stack = trainers(table, [0, 1], tmp_path, "cuda", compile=compiled, precision="fp32")
    compare_with_steps_alone(trainers(table, [0, 1], tmp_path), stack, 1e-3)
    with closing(StaticStep(stack)) as step:
        step([0, 0])
        torch.cuda.set_sync_debug_mode("error")
        try:
            step([1, 1])
        finally:
            torch.cuda.set_sync_debug_mode("default")
