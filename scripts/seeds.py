"""Prints one metric of a study as a Markdown table with every seed, for the pages under docs/.

Usage: python scripts/seeds.py STUDY_FOLDER METRIC
"""

import sys

from lengthgen.report.results import read_study_result
from lengthgen.report.score_tables import lengths_of
from lengthgen.store.folders import StudyFolder

FORMATS = {"perplexity": "{:.3g}", "perplexity_chunked": "{:.3g}", "receptive_field": "{:.0f}", "resolution": "{:.2g}"}


def cell(method, length, metric):
    values = method.values(length, metric)
    texts = [FORMATS[metric].format(value) if metric in FORMATS else f"{100 * value:.3g}" for value in values]
    return " ".join(texts) if len(set(texts)) != 1 else f"all {texts[0]}"


if __name__ == "__main__":
    methods, metric = read_study_result(StudyFolder.open(sys.argv[1])).methods, sys.argv[2]
    lengths = [length for length in lengths_of(methods) if methods[0].values(length, metric)]
    print("| Method |", " | ".join(f"{length:,}" for length in lengths), "|")
    print("|---" * (len(lengths) + 1) + "|")
    for method in methods:
        print(f"| {method.name} |", " | ".join(cell(method, length, metric) for length in lengths), "|")
