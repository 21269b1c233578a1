"""Pools several studies to ask how well the diagnostics predict extrapolation.

Usage: python scripts/prediction.py FIGURE.svg STUDY_FOLDER...
A method whose name an earlier study has is left out.
"""

import sys
from pathlib import Path

from lengthgen.cli.terminal import show_table
from lengthgen.report.diagnoses import prediction
from lengthgen.report.kit import plots
from lengthgen.report.results import read_study_result
from lengthgen.store.folders import StudyFolder

if __name__ == "__main__":
    methods = {}
    for folder in sys.argv[2:]:
        for method in read_study_result(StudyFolder.open(folder)).methods:
            methods.setdefault(method.name, method)
    with plots.drawing():
        table, rendered = prediction(list(methods.values()))
    show_table(table)
    Path(sys.argv[1]).write_bytes(rendered.svg)
