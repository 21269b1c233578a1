"""The certified adder from nothing to a million digits, checked against Python's integers.

Usage: python benchmarks/adder.py
"""

import random
import subprocess
import sys
import tempfile
import time

import numpy as np
from common import in_new_process, print_machine, print_table, resident_megabytes

from lengthgen.runs.stored import StoredRun
from lengthgen.store.run_folder import RunFolder

sys.set_int_max_str_digits(0)


def lengthgen(*arguments, text=None):
    """The command's output, and its seconds from start to exit."""
    started = time.perf_counter()
    done = subprocess.run(
        [sys.executable, "-m", "lengthgen", *arguments], input=text, text=True, capture_output=True, check=True
    )
    return done.stdout, time.perf_counter() - started


def digits(count, seed):
    return "1" + "".join(random.Random(seed).choices("0123456789", k=count - 1))


def add(a, b, step=2000):
    """Python's integers, a piece at a time: turning a million digits into one takes minutes."""
    pieces, carry, b = [], 0, b.zfill(len(a))
    for end in range(len(a), 0, -step):
        start = max(end - step, 0)
        carry, piece = divmod(int(a[start:end]) + int(b[start:end]) + carry, 10 ** (end - start))
        pieces.append(str(piece).zfill(end - start))
    return str(carry) + "".join(reversed(pieces))


def teacher_forced(run):
    stored = StoredRun(RunFolder.open(run), None, trust_code=False)
    model, started, right = stored.predictor("cpu"), time.perf_counter(), True
    for a, b in ((digits(10**6, 0), digits(10**6, 1)), ("9" * 10**6, "1")):
        example = stored.task.pose(f"{a}+{b}")
        guess = model.predict(example, np.random.default_rng(0)).guess[example.target[:, 1:]]
        right &= "".join(stored.task.spell(guess)) == add(a, b)[::-1] + "$"
    print(right, (time.perf_counter() - started) / 2, resident_megabytes())


def main(out):
    print_machine()
    run = f"{out}/runs/local-coupling-seed0"
    text, seconds = lengthgen(
        "run", "certified-addition", "seeds=[0]", "train.threads=1", "--device", "cpu", "--out", out
    )
    rows = [
        [
            "Train, score, certify and report one seed, on one thread",
            str("every length: 1 of 1" in text),
            f"{seconds:.0f} s",
        ]
    ]
    for name, a, b in (("random", digits(10**5, 0), digits(10**5, 1)), ("99…9 + 1", "9" * 10**5, "1")):
        text, seconds = lengthgen("solve", run, "-", text=f"{a}+{b}")
        rows.append([f"`solve`, 100,000 digits, {name}", str(int(text) == int(a) + int(b)), f"{seconds:.0f} s"])
    right, seconds, megabytes = in_new_process(run).split()
    cost = f"{float(seconds):.0f} s each, {float(megabytes) / 1000:.1f} GB in all"
    rows.append(["Teacher-forced, 1,000,000 digits, random and 99…9 + 1", right, cost])
    print_table(["Case", "right", "cost"], rows)


if __name__ == "__main__":
    if sys.argv[1:]:
        teacher_forced(sys.argv[1])
    else:
        with tempfile.TemporaryDirectory() as scratch:
            main(scratch)
