"""Times `lengthgen adapt` with its default settings, probes the result, and adds both to targets.csv.

Usage: python benchmarks/adapt/targets.py MODEL LENGTH --seeds N... [--lengths 512,2k,8k] --folder FOLDER
The checkpoints and their probes stay in the folder. Without --seeds, the source is probed. Without --lengths nothing
is, and only the rows of the command's own test are added, whose metrics start with the model that they are of.
"""

import argparse
import csv
import os
import subprocess
import sys
import time
from pathlib import Path

from lengthgen.adaptation.result import Adaptation

SHEET = Path(__file__).with_name("targets.csv")
COMMAND = [sys.executable, "-m", "lengthgen"]
METRICS = ("loss", "keys", "effective_length")


def adapted(model, length, seed, out):
    """Return the rows of the run's cost and of its own test."""
    assert not list(out.parent.glob(f"{out.name}*")), "a run that resumes cannot be timed"
    started = time.perf_counter()
    process = subprocess.Popen([*COMMAND, "adapt", model, "--length", length, "--seed", seed, "--out", out])
    usage = os.wait4(process.pid, 0)[2]
    seconds = time.perf_counter() - started
    result = Adaptation(out)
    progress = result.record.progress
    cost = {"seconds": seconds, "test_seconds": progress.test_seconds, "peak_mb": usage.ru_maxrss * 1024 / 1e6}
    cost |= {"steps": progress.step, "better": result.better}
    return [["", name, round(value)] for name, value in cost.items()] + tested(result)


def tested(result):
    return [[row["length"], f"{row['model']}_{row['metric']}", round(row["value"], 4)] for row in result.rows]


def probed(model, lengths, out):
    subprocess.run([*COMMAND, "probe", model, "--methods", "stock", "--lengths", lengths, "--out", out], check=True)
    rows = csv.DictReader((out / "results.csv").read_text("utf-8").splitlines())
    own = [row for row in rows if row["method"] == "stock" and row["metric"] in METRICS]
    return [[row["length"], row["metric"], row["value"]] for row in own]


def record(key, rows):
    with SHEET.open("a", encoding="utf-8", newline="") as file:
        csv.writer(file, lineterminator="\n").writerows(key + row for row in rows)


def main(given):
    name = Path(given.model).name
    if not given.seeds:
        record([name, given.length, "source"], probed(given.model, given.lengths, given.folder / f"probe-{name}"))
    for seed in given.seeds:
        out = given.folder / f"{name}-{given.length}-seed{seed}"
        key = [name, given.length, seed]
        record(key, adapted(given.model, given.length, seed, out))
        if given.lengths:
            record(key, probed(out, given.lengths, given.folder / f"probe-{out.name}"))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("length")
    parser.add_argument("--seeds", nargs="+", default=[])
    parser.add_argument("--lengths")
    parser.add_argument("--folder", type=Path, required=True)
    main(parser.parse_args())
