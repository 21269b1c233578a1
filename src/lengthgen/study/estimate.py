"""A dry run: checks a study and estimates how long it will take, by timing a little of its real work."""

import math
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from pathlib import Path

import torch

from lengthgen.devices import seeded
from lengthgen.evaluation import DecoderPredictor
from lengthgen.evaluation.perplexity import PerplexityEvaluator
from lengthgen.launch.local import LocalLauncher
from lengthgen.methods.method import Method
from lengthgen.standins.trained import TrainedForecaster
from lengthgen.store.folders import StudyFolder
from lengthgen.study.file import StudyFile
from lengthgen.study.plan import Plan, PlannedMethod
from lengthgen.study.tuning import Tuner
from lengthgen.tasks import DataSource
from lengthgen.training.loop import step_for
from lengthgen.training.static_step import StaticStep

_TIMED_TOKENS = 4096
"""The most tokens that are timed on a CPU. A larger batch is timed on a part of this size."""
_TIMED_WINDOWS = 8
"""The most examples of text that are timed. Each also has the longest test's text scored, however short it is."""
_SECONDS = 0.4


@dataclass
class TimeEstimate:
    """The time that one method's runs will take."""

    method: str
    parameters: int
    scoring: float
    """Seconds per run."""
    training: float = 0
    """Seconds per run; 0 where an earlier method's training is shared."""
    runs: int = 0
    """How many of its runs are still to do."""
    stack: int = 1
    """How many runs are trained at once. `training` is then one run's share."""


@dataclass
class DryRun:
    """What a study would cost on this machine."""

    notices: list[str]
    methods: dict[str, TimeEstimate] = field(default_factory=dict)
    runs: int = 0
    """How many runs are still to do."""
    seconds: float = 0


def dry_run(study: StudyFile, out: Path | None, chosen: Sequence[str], launcher: LocalLauncher) -> DryRun:
    """Check the study and estimate its time, without training. `out` is only read."""
    threads = torch.get_num_threads()
    with tempfile.TemporaryDirectory(prefix="lengthgen-") as scratch:
        folder = StudyFolder(out or Path(scratch))
        folder.corpora = Path(scratch) / "corpus"
        tuner = Tuner(study, folder, chosen)
        plan = tuner.plan_methods(launcher.hardware)
        total = DryRun(list(dict.fromkeys(plan.notices)))
        try:
            if tuner.undecided:
                trials = tuner.plan_trials(plan, launcher.hardware)
                total.notices = list(dict.fromkeys(trials.notices))
                add_estimate(total, trials, launcher)
            add_estimate(total, plan, launcher)
        finally:
            torch.set_num_threads(threads)
    return total


def add_estimate(total: DryRun, plan: Plan, launcher: LocalLauncher) -> None:
    """Add a row for each method of a plan that has runs to do, and the time of those runs."""
    device = launcher.hardware.device
    work = plan.work()
    step_seconds: dict[tuple[str, int], float] = {}
    seconds = 0.0
    for stack in work.stacks:
        first = plan.methods[stack[0].methods[0]]
        torch.set_num_threads(first.threads)
        for name in [name for request in stack for name in request.methods]:
            planned = plan.methods[name]
            if name not in total.methods:
                scoring = _time_scoring(planned, device)
                total.methods[name] = TimeEstimate(name, planned.record.parameters, scoring)
            total.methods[name].runs += 1
            seconds += total.methods[name].scoring
        runs = [plan.folder.run(request.run) for request in stack]
        if runs[0].weights.exists():
            continue
        key = first.record.stem, len(stack)
        if key not in step_seconds:
            step_seconds[key] = time_step(first.method, first.task, device, len(stack)) / len(stack)
        row = total.methods[first.name]
        if len(stack) >= row.stack:
            row.training = step_seconds[key] * first.record.steps
            row.stack = len(stack)
        seconds += step_seconds[key] * sum(first.record.steps - run.status().step for run in runs)
    rounds = math.ceil(len(work.stacks) / launcher.stacks_at_once(work))
    total.seconds += seconds * rounds / max(len(work.stacks), 1)
    total.runs += len(work.requests)


def time_step(method: Method, task: DataSource, device: str, stack: int = 1) -> float:
    """Time one training step of a stack of runs. It is not compiled, which would take longer than all the rest.

    A curriculum is left out, since its first steps are its shortest.
    """
    config = method.train
    rows = config.batch_size
    if device == "cpu":
        rows = min(rows, max(_TIMED_TOKENS // (stack * method.sizes.train_tokens), 1))
    parts = math.ceil(config.accumulate * rows / config.batch_size)
    changes = {"batch_size": rows, "accumulate": parts, "compile": False, "curriculum": None}
    smaller = replace(method, train=config.model_copy(update=changes))
    trainers = [smaller.trainer(task, seed, seed, device) for seed in range(stack)]
    with closing(StaticStep(trainers)) if config.compile else step_for(trainers) as take:
        whole = _time(lambda step: float(take([step] * stack)[0]))
    if rows == config.batch_size:
        return whole
    update = stack * _time(lambda _: trainers[0].optimizer.step(0.0))  # it costs the same for any batch
    return update + max(whole - update, 0) * config.batch_size / rows


def _time_scoring(planned: PlannedMethod, device: str) -> float:
    """Estimate the seconds to score one run. Long tests are extrapolated from those up to a few thousand tokens."""
    method = planned.method
    task = planned.task
    with seeded(0):
        model = DecoderPredictor(method.build_for_tests(task.vocabulary).to(device).eval(), method.ids.build())
    growth = 1.5 if any(pattern.full for pattern in model.decoder.patterns) else 1.0  # between linear and quadratic
    tests = method.evaluator(task)
    timed: dict[int, float] = {}  # the seconds per example, by its tokens
    total = 0.0
    for size in tests.sizes():
        tokens = task.footprint(size).tokens
        examples = tests.examples_at(size)
        if tokens <= _TIMED_TOKENS or not timed:
            count = min(max(_TIMED_TOKENS // 2 // tokens, 1), examples)
            if isinstance(tests, PerplexityEvaluator):
                count = min(count, _TIMED_WINDOWS)
            evaluator = method.evaluator(task, examples=count)
            if device != "cpu" or not timed:  # a first pass may compile a kernel, which on a CPU serves every length
                method.evaluator(task, examples=count).score(model, size)
            started = time.perf_counter()
            evaluator.score(model, size)
            timed[tokens] = (time.perf_counter() - started) / count
        base = tokens if tokens in timed else max(timed)
        total += examples * timed[base] * (tokens / base) ** growth
    if planned.record.forecast_lengths:
        total += _time_forecast(TrainedForecaster(model, task, method.eval), planned.record.forecast_lengths)
    return total


def _time_forecast(forecaster: TrainedForecaster, lengths: list[int]) -> float:
    """Estimate the seconds to forecast these lengths. A stand-in costs the same for each."""
    count = min(max(_TIMED_TOKENS // forecaster.trained, 1), forecaster.effort.examples)
    started = time.perf_counter()
    forecaster.read(forecaster.trained, count)
    seconds = (time.perf_counter() - started) / count
    return seconds * forecaster.most_stand_ins(lengths)


def _time(action: Callable[[int], object]) -> float:
    """Time an action: the mean of a few calls. A first call is left out, since it may compile a kernel."""
    action(0)
    started = time.perf_counter()
    calls = 0
    while not calls or time.perf_counter() - started < _SECONDS:
        calls += 1
        action(calls)
    return (time.perf_counter() - started) / calls
