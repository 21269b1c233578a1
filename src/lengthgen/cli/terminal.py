"""Prints tables to standard output, and messages to standard error."""

import sys

from rich.console import Console

from lengthgen.report.kit.tables import Table
from lengthgen.report.kit.text import PIPE_WIDTH, as_text


def say(text: str) -> None:
    """Print a message to standard error."""
    print(text, file=sys.stderr, flush=True)


def show_table(table: Table) -> None:
    if table.rows:
        console = Console(width=None if sys.stdout.isatty() else PIPE_WIDTH, force_jupyter=False)
        print(as_text(table, console), end="\n\n")
