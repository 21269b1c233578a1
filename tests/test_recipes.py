"""Every recipe is valid at its own size, and each of its trainings takes a step."""

import math

import pytest

from lengthgen import devices, recipes
from lengthgen.devices import Hardware
from lengthgen.runs.spec import TrainingSpec
from lengthgen.store.folders import StudyFolder
from lengthgen.study.file import read_study
from lengthgen.study.plan import StudyPlan
from lengthgen.training.step import Trainer

MOST_PARAMETERS = 60_000_000


@pytest.fixture(scope="module")
def corpora(tmp_path_factory):
    return tmp_path_factory.mktemp("shelf")


@pytest.mark.parametrize("name", recipes.names())
def test_a_recipe_builds_and_takes_a_step(name, tmp_path, corpora, monkeypatch):
    monkeypatch.setattr(devices, "memory_of", lambda device: 80 * 10**9)  # the paper-scale ones are for GPUs
    folder = StudyFolder(tmp_path)
    folder.corpora = corpora
    plan = StudyPlan(read_study(name), folder, None, Hardware("cpu"))
    for method in {run.methods[0].name: run.methods[0] for run in plan.runs.values()}.values():
        record, task = plan.records[method.name]["setup"], plan.tasks[method.name]
        # The plan has built each model whole, without storage. To step, a very large one keeps a single layer.
        if plan.records[method.name]["parameters"] > MOST_PARAMETERS:
            record = record | {"model": record["model"] | {"layers": 1}}
        setup = TrainingSpec.restore(record | {"train": record["train"] | {"batch_size": 1}}, tmp_path, {})
        trainer = Trainer(setup.build(task.vocabulary), task, setup.ids.build(), setup.train, 0, 0)
        before = trainer.decoder.head.weight.clone()
        assert math.isfinite(trainer.step(0))
        assert not trainer.decoder.head.weight.equal(before)
