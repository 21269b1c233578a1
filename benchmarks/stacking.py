"""Eight seeds one after another, beside the same seeds with `train.stack` and `train.compile`.

Usage: python benchmarks/stacking.py [RECIPE:METHOD ...] [--device cuda] [--steps N]
"""

import argparse
import tempfile
from contextlib import ExitStack
from dataclasses import replace
from itertools import count
from pathlib import Path

from common import print_machine, print_table, race

from lengthgen.devices import Hardware, without_denormals
from lengthgen.store.folders import StudyFolder
from lengthgen.study.file import read_study
from lengthgen.study.reconcile import reconcile
from lengthgen.training.loop import step_for

SEEDS = 8
WAYS = {
    "One after another": (1, False),
    "Compiled": (1, True),
    "Stacked": (SEEDS, False),
    "Stacked and compiled": (SEEDS, True),
}


def seconds_a_step(case, device, steps):
    """The time that each way takes for one step of one seed."""
    recipe, name = case.split(":")
    with tempfile.TemporaryDirectory() as folder, ExitStack() as cleanup, without_denormals():
        plan = reconcile(read_study(recipe), StudyFolder(Path(folder)), [name], Hardware(device))
        training, task = plan.methods[name].method, plan.methods[name].task

        def contender(stack, compiled):
            spec = replace(training, train=training.train.model_copy(update={"compile": compiled}))
            trainers = [spec.trainer(task, seed, seed, device) for seed in range(stack)]
            step, numbers = cleanup.enter_context(step_for(trainers)), count()
            return lambda: [step([next(numbers)] * stack) for _ in range(steps * SEEDS // stack)]

        seconds = race({way: contender(*options) for way, options in WAYS.items()}, 5)
    return {way: total / (steps * SEEDS) for way, total in seconds.items()}


def show(cases, device, steps):
    rows = []
    for case in cases:
        alone, *others = seconds_a_step(case, device, steps).values()
        rows.append([f"`{case}`", f"{alone * 1e3:.1f} ms", *(f"{alone / seconds:.2f} × as fast" for seconds in others)])
    print_table(["One step of one seed", *WAYS], rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=["demo-addition:local-coupling", "demo-text:rope"])
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--steps", type=int, default=5, help="steps of each seed in one timed round")
    arguments = parser.parse_args()
    print_machine(arguments.device)
    show(arguments.cases, arguments.device, arguments.steps)
