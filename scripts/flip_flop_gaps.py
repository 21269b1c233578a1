"""Prints as CSV how often each run of a flip-flop study reads a bit rightly, by the number of ignores before the read.

Usage: python scripts/flip_flop_gaps.py STUDY_FOLDER > results/flip-flop-gaps.csv
"""

import random
import sys

import torch

import lengthgen as lg

GAPS = (0, 2, 4, 8, 16, 64)
EXAMPLES = 200
INSTRUCTIONS = 256


def problem(rng: random.Random, gap: int) -> str:
    """Instructions as in training, which end with a write, `gap` ignores and a read."""
    kinds = ["w", *rng.choices("wri", [1, 1, 8], k=INSTRUCTIONS - gap - 3), "w", *"i" * gap, "r"]
    return " ".join(kind if kind == "r" else kind + rng.choice("01") for kind in kinds)


@torch.no_grad()
def accuracy(model: torch.nn.Module, gap: int) -> float:
    rng = random.Random(gap)
    tokens = torch.cat([model.encode(problem(rng, gap))[0] for _ in range(EXAMPLES)])
    written = torch.cat([model(part[:, :-1])[:, -1].argmax(-1) for part in tokens.split(10)])
    return float((written == tokens[:, -1]).float().mean())


if __name__ == "__main__":
    results = lg.read(sys.argv[1])
    runs = {(row["method"], row["init_seed"]): row["run"] for row in results.rows}
    print("method,seed,length,metric,value")
    for (method, seed), run in runs.items():
        model = lg.load(results.folder / run)
        for gap in GAPS:
            print(f"{method},{seed},{INSTRUCTIONS},read_accuracy@gap{gap},{accuracy(model, gap):.6g}")
