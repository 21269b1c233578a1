"""Writes CSV files in which text stays text."""

import csv
import io
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from lengthgen.store.files import write_bytes

RUN_COLUMNS = ("method", "init_seed", "data_seed", "run")
RESULT_COLUMNS = (*RUN_COLUMNS, "length", "second_length", "metric", "value", "examples")
"""The header of results.csv, for studies and probes alike."""
Row = tuple[Any, ...]


def write_csv(path: Path, columns: Sequence[str], rows: Iterable[Row]) -> None:
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(columns)
    writer.writerows([_cell(value) for value in row] for row in rows)
    write_bytes(path, text.getvalue().encode())


def _cell(value: Any) -> Any:
    if isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@")):
        return "'" + value  # a spreadsheet would run it as a formula
    return float(f"{value:.9g}") if isinstance(value, float) else value
