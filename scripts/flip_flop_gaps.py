"""Prints how often each method of a flip-flop study misreads a bit, by the number of ignores just before the read.

Usage: python scripts/flip_flop_gaps.py STUDY_FOLDER
"""

import random
import sys
from collections import defaultdict

import torch

import lengthgen as lg

GAPS, EXAMPLES, INSTRUCTIONS = (0, 2, 4, 8, 16, 64), 200, 256


def problem(rng: random.Random, gap: int) -> str:
    """Instructions as in training, which end with a write, `gap` ignores and a read."""
    kinds = ["w", *rng.choices("wri", [1, 1, 8], k=INSTRUCTIONS - gap - 3), "w", *"i" * gap, "r"]
    return " ".join(kind if kind == "r" else kind + rng.choice("01") for kind in kinds)


@torch.no_grad()
def error(model: torch.nn.Module, gap: int) -> float:
    rng = random.Random(gap)
    tokens = torch.cat([model.encode(problem(rng, gap))[0] for _ in range(EXAMPLES)])
    written = torch.cat([model(part[:, :-1])[:, -1].argmax(-1) for part in tokens.split(10)])
    return float((written != tokens[:, -1]).float().mean())


if __name__ == "__main__":
    results, runs = lg.read(sys.argv[1]), defaultdict(dict)
    for row in results.rows:
        runs[row["method"]][row["run"]] = None
    print("method", *GAPS, sep=" | ")
    for method, own in runs.items():
        models = [lg.load(results.folder / run) for run in own]
        print(method, *(" ".join(f"{100 * error(model, gap):.0f}" for model in models) for gap in GAPS), sep=" | ")
