"""`train.optimizer`: Muon's formula, and a user's own class."""

import copy

import numpy as np
import pytest
import torch

import lengthgen as lg
from lengthgen.store.run_folder import RunFolder
from lengthgen.training.checkpoints import TrainingHistory, read_tensors, restore_checkpoint, save_checkpoint
from lengthgen.training.optimizers import orthogonalized
from tests.support.commands import EXAMPLES, command, write_study
from tests.support.trainers import trainer_for

pytestmark = pytest.mark.usefixtures("blank_figures")
SIGNUM = f"{EXAMPLES / 'my_optimizer.py'}:Signum"
STUDY = 'lengths = [3]\n[task]\nkind = "addition"\ntrain_length = 3\n[methods.a]\nencoding = "rope"\n'
CLASSES = """
import torch
from torch.optim import LBFGS, SGD, NAdam


class Wandering(torch.optim.Optimizer):
    '''Has noise, rates of its own, and a state with numbers, lists and tables.'''

    def __init__(self, groups, lr):
        groups[0]["lr"] = 3 * lr
        super().__init__(groups, {"lr": lr, "count": 0})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            group["count"] += 1
            for weight in group["params"]:
                state = self.state[weight]
                state["last"] = [*state.get("last", [])[-1:], weight.grad.clone()]
                state["sizes"] = {0: state.get("sizes", {0: 0.0})[0] + float(weight.grad.norm())}
                change = sum(state["last"]) / (1 + state["sizes"][0]) + torch.randn_like(weight) / group["count"]
                weight.sub_(change, alpha=group["lr"])


class Forgetful(SGD):
    count = 0

    def step(self):
        self.count += 1
        for _ in range(self.count):
            super().step()


class Idle(SGD):
    def step(self):
        pass


class Hoarding(SGD):
    def step(self):
        super().step()
        self.param_groups[0]["seen"] = {1, 2}


class Plain:
    pass
"""


@pytest.fixture
def mine(tmp_path):
    (tmp_path / "mine.py").write_text(CLASSES)
    return tmp_path / "mine.py"


def weights(trainer):
    return {name: weight.detach().clone() for name, weight in trainer.decoder.named_parameters()}


def by_singular_values(matrix):
    left, values, right = np.linalg.svd(matrix, full_matrices=False)
    values = values / np.linalg.norm(values)
    for _ in range(5):
        values = 3.4445 * values - 4.775 * values**3 + 2.0315 * values**5
    return (left * values) @ right


@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64])
@pytest.mark.parametrize("shape", [(1, 1), (1, 9), (8, 8), (7, 30)])
def test_orthogonalizing_changes_only_the_singular_values(shape, dtype):
    draws = torch.Generator().manual_seed(0)
    matrices = torch.randn(3, *shape, dtype=dtype, generator=draws) * torch.tensor([1e-4, 1, 1e4])[:, None, None]
    wanted = [by_singular_values(matrix.astype(np.complex128)) for matrix in matrices.numpy()]
    np.testing.assert_allclose(orthogonalized(matrices), wanted, atol=1e-4)


def test_a_gradient_of_zero_gives_no_step():
    assert not orthogonalized(torch.zeros(1, 4, 4)).any()


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_muon_takes_the_steps_of_torchs_muon_on_the_blocks_and_of_adamw_elsewhere(precision):
    train = {"optimizer": {"kind": "muon", "momentum": 0.8}, "weight_decay": 0.5, "precision": precision, "clip": 0}
    trainer = trainer_for(encoding="fire", model={"feed_forward": 40}, train=train | {"steps": 4})
    start = weights(trainer)
    twin = copy.deepcopy(start)
    matrices = [name for name in twin if name.startswith("blocks") and twin[name].ndim == 2]
    others = [twin[name] for name in twin if name not in (*matrices, "head.weight")]
    references = [
        torch.optim.Muon([twin[name] for name in matrices], 1, 0.5, 0.8, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW([{"params": [twin["head.weight"]]}, {"params": others, "weight_decay": 0}], weight_decay=0.5),
    ]
    draws = torch.Generator().manual_seed(0)
    for step in range(4):
        for name, weight in trainer.decoder.named_parameters():
            weight.grad = torch.randn(weight.shape, generator=draws)
            twin[name].grad = weight.grad.clone()
        trainer.update(step)
        for reference in references:
            for group in reference.param_groups:
                group["lr"] = trainer.config.rate_at(step)
            reference.step()
    for name, weight in weights(trainer).items():
        error = (weight - twin[name]).norm() / (twin[name] - start[name]).norm()
        assert error < (0.05 if name in matrices else 1e-3), name  # torch's own is in bf16


@pytest.mark.parametrize("kind", ["adamw", "muon", SIGNUM, "{}:NAdam", "{}:Wandering"])
def test_a_checkpoint_resumes_bit_for_bit(kind, mine, tmp_path):
    straight, resumed = (trainer_for(train={"optimizer": kind.format(mine), "batch_size": 4}) for _ in range(2))
    run = RunFolder(tmp_path)
    for step in range(3):
        straight.step(step)
    save_checkpoint(run, straight, TrainingHistory(3), {})
    restore_checkpoint(run, resumed, "", print)
    for step in range(3, 6):
        straight.step(step)
        resumed.step(step)
    torch.testing.assert_close(weights(resumed), weights(straight), atol=0, rtol=0)


def test_a_users_class_gets_its_options_the_schedule_and_the_decay(mine):
    train = {"optimizer": {"kind": f"{mine}:SGD", "maximize": True}, "weight_decay": 0.5, "learning_rate": 0.4}
    trainer = trainer_for(train=train | {"warmup": 4})
    before = weights(trainer)
    trainer.step(0)
    for name, weight in trainer.decoder.named_parameters():
        decay = 0.5 if weight.ndim == 2 and name != "tokens.weight" else 0
        torch.testing.assert_close(weight, before[name] + 0.1 * (weight.grad - decay * before[name]))


def test_a_rate_that_a_users_class_gives_a_group_keeps_its_ratio(mine):
    trainer = trainer_for(train={"optimizer": f"{mine}:Wandering", "learning_rate": 0.4, "warmup": 4})
    trainer.step(0)
    assert [group["lr"] for group in trainer.optimizer._optimizer.param_groups] == pytest.approx([0.3, 0.1, 0.1])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (["train.optimizer=moun"], 'unknown kind "moun". Did you mean "muon"?'),
        (["train.optimizer=muon", "train.optimizer.momentum=1.5"], "train.optimizer.momentum: should be less than 1"),
        (["train.optimizer=3"], "train.optimizer: expected a kind's name"),
        (["train.optimizer=mine.py:Plain"], "must be a subclass of torch.optim.Optimizer"),
        (["train.optimizer=mine.py:SGD", "train.optimizer.momentom=0.9"], 'Did you mean "momentum"?'),
        (["train.optimizer=mine.py:SGD", "train.optimizer.lr=0.1"], "set train.learning_rate instead"),
        (["train.optimizer=mine.py:SGD", "train.optimizer.momentum=-1"], "Invalid momentum value"),
        (["train.optimizer=mine.py:LBFGS"], 'fails the check "steps"'),
        (["train.optimizer=mine.py:Idle"], "it leaves a weight as it was"),
        (["train.optimizer=mine.py:Forgetful"], 'fails the check "resuming": it goes on differently'),
        (["train.optimizer=mine.py:Hoarding"], "its state holds a set"),
    ],
)
def test_an_optimizer_that_cannot_serve_is_refused_before_anything_is_written(changes, message, mine, tmp_path):
    code, _, err = command("run", write_study(tmp_path, STUDY), *changes, "--out", tmp_path / "out")
    assert (code, message in " ".join(err.split())) == (2, True), err
    assert not (tmp_path / "out").exists()


def test_check_tests_an_optimizer_by_itself(mine):
    assert command("check", SIGNUM, "momentum=0.5").code == 0
    assert command("check", "muon").code == 0
    assert command("check", f"{mine}:Forgetful").code == 1


def test_a_changed_optimizer_is_another_study_and_a_run_loads_without_its_file(mine, tmp_path):
    arguments = ["run", write_study(tmp_path, STUDY), "seeds=1", "--out", tmp_path / "out"]
    assert command(*arguments, "train.optimizer=mine.py:NAdam").code == 0
    assert "train.optimizer.kind" in command(*arguments, "train.optimizer=mine.py:SGD").err
    mine.write_text(CLASSES + "# changed\n")
    assert "an earlier version of mine.py" in command(*arguments, "train.optimizer=mine.py:NAdam").err
    mine.unlink()
    assert command("eval", tmp_path / "out/runs/a-seed0", "--lengths", "4", "--trust-code").code == 0


def test_muon_trains_in_a_stack_as_alone_and_from_another_run(tmp_path):
    later = '[methods.b]\nencoding = "rope"\ntrain.start_from = "method:a"\n'
    study = write_study(tmp_path, STUDY + later)
    found = []
    for changes in (["train.optimizer=muon"], ["train.optimizer=muon", "train.stack=2"], ["train.optimizer=adamw"]):
        out = tmp_path / str(len(found))
        assert not lg.run(study, changes, out=out).failures
        found.append(read_tensors(out / "runs/b-seed1/weights.safetensors")[0])
    alone, stacked, adamw = found
    torch.testing.assert_close(stacked, alone, atol=1e-4, rtol=0)
    assert (alone["blocks.0.up.weight"] - adamw["blocks.0.up.weight"]).abs().max() > 1e-2
