"""Every recipe is valid at its own size, and each of its trainings takes a step."""

import math
from dataclasses import replace

import pytest
import torch
from torch import nn

from lengthgen import devices, recipes
from lengthgen.devices import Hardware
from lengthgen.store.folders import StudyFolder
from lengthgen.study.file import read_study
from lengthgen.study.tuning import Tuner

MOST_PARAMETERS = 60_000_000


@pytest.fixture(scope="module")
def corpora(tmp_path_factory):
    return tmp_path_factory.mktemp("corpora")


@pytest.fixture(autouse=True)
def quick_initializers(monkeypatch):
    """Drawing billions of first weights would take most of these tests' time, so large matrices repeat a sample."""
    sample = torch.randn(1_000_003)

    def for_large_matrices(name, fill):
        usual = getattr(nn.init, name)

        def initialize(tensor, **options):
            return (fill if tensor.numel() > 100_000 and not tensor.is_meta else usual)(tensor, **options)

        monkeypatch.setattr(nn.init, name, initialize)

    def repeat_sample(tensor, std=1.0):
        for part in tensor.data.view(-1).split(len(sample)):
            torch.mul(sample[: len(part)], std, out=part)

    for_large_matrices("normal_", repeat_sample)
    for_large_matrices("kaiming_uniform_", lambda tensor, **_: None)  # `normal_` overwrites it


@pytest.mark.parametrize("name", recipes.names())
def test_a_recipe_builds_and_takes_a_step(name, tmp_path, corpora, monkeypatch):
    monkeypatch.setattr(devices, "memory_of", lambda device: 80 * 10**9)  # the paper-scale ones are for GPUs
    folder = StudyFolder(tmp_path)
    folder.corpora = corpora
    study = read_study(name)
    tuner = Tuner(study, folder, list(study.methods))
    plan = tuner.plan_methods(Hardware("cpu"))
    if tuner.undecided:  # every trial is built, and the first of each method takes the step
        tuner.plan_trials(plan, Hardware("cpu"))
        assert len({len(draft.tune.points()) for draft in study.methods.values() if draft.tune}) == 1
    for planned in {methods[0].name: methods[0] for methods in plan.runs().values()}.values():
        spec, task = planned.method, planned.task
        # The plan has built each model whole, without storage. To step, a very large one keeps a single layer.
        if planned.record.parameters > MOST_PARAMETERS:
            spec = replace(spec, model=spec.model.model_copy(update={"layers": 1}))
        trainer = replace(spec, train=spec.train.model_copy(update={"batch_size": 1})).trainer(task, 0, 0)
        before = trainer.decoder.head.weight.clone()
        assert math.isfinite(trainer.step(0))
        assert not trainer.decoder.head.weight.equal(before)
