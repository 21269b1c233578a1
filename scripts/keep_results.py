"""Copies every seed's scores from a study's folder to results/NAME.csv, from which `make docs` writes the tables.

Usage: python scripts/keep_results.py STUDY_FOLDER NAME
"""

import csv
import json
import sys
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from statistics import fmean

RESULTS = Path(__file__).parents[1] / "results"
COLUMNS = ("method", "seed", "length", "metric", "value")

Score = tuple[str, str, str, str, str | float]


def read_csv(file: Path) -> list[dict[str, str]]:
    with file.open(encoding="utf-8-sig", newline="") as stream:
        return list(csv.DictReader(stream))


def by_run(rows: list[dict[str, str]]) -> dict[tuple[str, str], list[dict[str, str]]]:
    runs = defaultdict(list)
    for row in rows:
        runs[row["method"], row["init_seed"]].append(row)
    return runs


def scores(folder: Path) -> Iterator[Score]:
    """Yield the rows of results.csv, and the smallest margin of each certificate."""
    for row in read_csv(folder / "results.csv"):
        if row["init_seed"] != row["data_seed"] or row["second_length"]:
            sys.exit(f"{folder}: results/ has no columns for a grid of seeds or for a second length")
        method, seed = row["method"], row["init_seed"]
        yield method, seed, row["length"], row["metric"], row["value"]
        if row["metric"] == "certified":
            certificate = folder / row["run"] / "certificate.json"
            if certificate.exists():
                yield method, seed, "", "smallest_margin", json.loads(certificate.read_bytes())["smallest_margin"]


def huang_scores(folder: Path) -> Iterator[Score]:
    """Yield the two scores by which the recipe `huang` is compared with Huang et al.'s table."""
    for (method, seed), rows in by_run(read_csv(folder / "results.csv")).items():
        long_tests = [row for row in rows if row["metric"] == "exact_match" and int(row["length"]) > 100]
        yield method, seed, "", "exact_match_101_to_150", fmean(float(row["value"]) for row in long_tests)
    for (method, seed), rows in by_run(read_csv(folder / "tracking.csv")).items():
        yield method, seed, "125", "exact_match_when_stopped", score_when_stopped(rows)


def score_when_stopped(tracked: list[dict[str, str]]) -> str | float:
    """The score at length 125 at the first step that is perfect at 25 and 50. It is empty if no step is."""
    steps = defaultdict(dict)
    for row in tracked:
        steps[int(row["step"])][int(row["length"])] = float(row["value"])
    for _, by_length in sorted(steps.items()):
        if by_length[25] == by_length[50] == 1:
            return by_length[125]
    return ""


def keep(folder: Path, file: Path) -> None:
    rows = list(scores(folder))
    if file.stem == "huang":
        rows += huang_scores(folder)
    with file.open("w", encoding="utf-8", newline="") as stream:
        csv.writer(stream, lineterminator="\n").writerows([COLUMNS, *rows])


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    keep(Path(sys.argv[1]), RESULTS / f"{sys.argv[2]}.csv")
