"""Prints tables to standard output and progress to standard error. Users' text is never read as markup."""

import sys
import time
from typing import Self

from rich import box
from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn
from rich.table import Table as Grid
from rich.text import Text

from lengthgen.report.kit.tables import Table

LINE_SECONDS = 15
"""The time between lines of progress, where there is no terminal."""


def say(text: str) -> None:
    """Print a message to standard error."""
    print(text, file=sys.stderr, flush=True)


def duration(seconds: float) -> str:
    """Write a time in the unit that suits its size."""
    if seconds < 90:
        return f"{seconds:.0f} s"
    if seconds < 90 * 60:
        return f"{seconds / 60:.1f} min"
    if seconds < 72 * 3600:
        return f"{seconds / 3600:.1f} h"
    return f"{seconds / 86400:,.1f} days"


def show_table(table: Table) -> None:
    if not table.rows:
        return
    # In a file or a pipe, each row stays on one line.
    console = Console(width=None if sys.stdout.isatty() else 100_000, highlight=False)
    grid = Grid(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for column, name in enumerate(table.header):
        grid.add_column(Text(name), justify="left" if column in table.words else "right", overflow="fold")
    for row in table.rows:
        grid.add_row(*map(Text, row))
    console.print(Text(table.title, style="bold"))
    with console.capture() as captured:
        console.print(grid)
    print("\n".join(line.rstrip() for line in captured.get().splitlines()))  # rich pads the lines
    if table.note:
        console.print(Text(table.note, style="dim"), width=min(console.width, 110))
    print()


class ProgressBars:
    """Progress bars on standard error, if that is a terminal."""

    def __init__(self) -> None:
        self._live = sys.stderr.isatty()
        self._console = Console(stderr=True, highlight=False, markup=False, emoji=False, soft_wrap=not self._live)
        columns = (
            TextColumn("{task.description}", markup=False),
            BarColumn(24),
            TextColumn("{task.fields[note]}", markup=False),
        )
        self._bars = Progress(*columns, console=self._console, transient=True, disable=not self._live)
        self._last_line = time.monotonic()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._live:
            self._bars.stop()

    def notice(self, text: str) -> None:
        self._console.print(text)
