"""`discover` on 30,000 pairs of at most 10 characters a field, tested on 100 new prompts of length 1,000.

Each seed has pairs and a model of its own. Two seeds run at once, each on one thread.

Usage: python benchmarks/discovery.py [TASK ...]
"""

import json
import os
import random
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from common import print_machine, print_table
from invented_tasks import INVENTED
from rule_tasks import TARGETS

from lengthgen.evaluation.predictor import read_answer
from lengthgen.runs.loading import attempt
from lengthgen.runs.stored import StoredRun
from lengthgen.store.run_folder import RunFolder

PAIRS, LONGEST, TESTS, TEST_LENGTH, SEEDS = 30_000, 10, 100, 1000, range(5, 10)


class Trial(NamedTuple):
    """One seed of one task. `run` is None if no rule was found."""

    run: Path | None
    seconds: float
    output: str


def discover(scratch, task, seed):
    rng, out = random.Random(seed), scratch / f"{task.__name__}-{seed}"
    pairs = (task(rng, rng.randint(1, LONGEST)) for _ in range(PAIRS))
    file = out.with_suffix(".jsonl")
    file.write_text("".join(json.dumps({"prompt": prompt, "answer": answer}) + "\n" for prompt, answer in pairs))
    arguments = ["discover", file, f"seeds=[{seed}]", "train.threads=1", "--device", "cpu", "--out", out]
    started = time.perf_counter()
    done = subprocess.run(
        [sys.executable, "-m", "lengthgen", *arguments],
        text=True,
        capture_output=True,
        env=os.environ | {"OMP_NUM_THREADS": "1"},
    )
    run = out / f"runs/discovered-seed{seed}" if done.returncode == 0 else None
    return Trial(run, time.perf_counter() - started, done.stdout + done.stderr)


def count_right(run, pairs):
    """Teacher-forced, which for exact match equals greedy decoding. The first prompt is decoded too, to show that."""
    stored = StoredRun(RunFolder.open(run), None, trust_code=False)
    task, model, right = stored.task, stored.predictor("cpu"), []
    for prompt, answer in pairs:
        example = task.examples_of([(prompt, answer)])
        scored = example.target[:, 1:]
        guess = model.predict(example, np.random.default_rng(0)).guess[scored]
        is_whole = read_answer(task, example.response()) == answer
        right.append(is_whole and (guess == example.tokens[:, 1:][scored]).all())
    if right[0] and attempt(stored, model, pairs[0][0]).answer != pairs[0][1]:
        raise AssertionError(f"{run} decodes another answer than it was scored on")
    return sum(right), len(task.rule.alignment.taps), len(task.rule.table)


def row(task, trials):
    rng = random.Random("tests")
    pairs = [task(rng, TEST_LENGTH) for _ in range(TESTS)]
    for trial in trials:
        print(f"{task.__name__}\n{trial.output}", file=sys.stderr)
    scores = [count_right(trial.run, pairs) if trial.run else None for trial in trials]
    found = [score for score in scores if score]
    return [
        task.__name__.replace("_", " "),
        ", ".join(map(str, sorted({taps for _, taps, _ in found}))),
        f"{max((contexts for *_, contexts in found), default=0):,}",
        f"{sum('found rule: 1 of 1' in trial.output for trial in trials)} of {len(trials)}",
        " ".join(f"{100 * score[0] / TESTS:.0f}" if score else "none" for score in scores),
        f"{max(trial.seconds for trial in trials):.0f} s",
    ]


def main(scratch, names):
    print_machine()
    tasks = [task for task in TARGETS + INVENTED if task.__name__ in names or not names]
    with ThreadPoolExecutor(2) as pool:  # nothing is scored until all have been timed
        trials = [pool.map(partial(discover, scratch, task), SEEDS) for task in tasks]
    rows = [row(task, list(own)) for task, own in zip(tasks, trials, strict=True)]
    print_table(["Task", "Taps", "Contexts, at most", "Certified", "Each seed's exact match, %", "Time, at most"], rows)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder), sys.argv[1:])
