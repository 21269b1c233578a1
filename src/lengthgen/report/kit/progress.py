"""Shows progress in a terminal, a notebook or a log. Users' text is never read as markup."""

import sys
import time
from typing import Any, Self

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from lengthgen.report.kit.tables import duration

LINE_SECONDS = 15
"""The time between lines of progress, where there are no bars."""
_REDRAW_SECONDS = 0.5


def in_notebook() -> bool:
    return Console().is_jupyter


class ProgressBars:
    """Progress bars on standard error, if that is a terminal, or in a notebook's cell."""

    def __init__(self) -> None:
        self._is_notebook = in_notebook()
        self._is_terminal = sys.stderr.isatty() and not self._is_notebook
        self._live = self._is_terminal or self._is_notebook
        self._console = Console(stderr=True, highlight=False, markup=False, emoji=False, soft_wrap=not self._live)
        title = TextColumn("{task.description}", markup=False)
        note = TextColumn("{task.fields[note]}", markup=False)
        columns = (title, BarColumn(24), note)
        self._bars = Progress(*columns, console=self._console, transient=True, disable=not self._is_terminal)
        self._cell_output: Any = None
        self._last_drawn = 0.0
        self._last_line = time.monotonic()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._is_terminal:
            self._bars.stop()
        if self._cell_output is not None:
            self._cell_output.update({"text/plain": ""}, raw=True)

    def _draw(self) -> None:
        """In a notebook rich's own bars would need ipywidgets, so one output of the cell is replaced instead."""
        self._bars.start()
        if not self._is_notebook or time.monotonic() - self._last_drawn < _REDRAW_SECONDS:
            return
        from IPython.display import display

        self._last_drawn = time.monotonic()
        table = self._bars.make_tasks_table(self._bars.tasks)
        if self._cell_output is None:
            self._cell_output = display(table, display_id=True)
        else:
            self._cell_output.update(table)

    def notice(self, text: str) -> None:
        self._print(text)

    def _print(self, text: str) -> None:
        self._console.print(text)


class ShareProgress(ProgressBars):
    """Shows how far one piece of work is: a bar on a terminal, and a line now and then elsewhere."""

    def __init__(self, title: str) -> None:
        super().__init__()
        self._bar = self._bars.add_task(title, total=1, note="")

    def update(self, text: str, share: float, seconds_left: float | None = None) -> None:
        outlook = "" if seconds_left is None else f", about {duration(seconds_left)} left"
        note = f"{text} [{share:.0%}{outlook}]"
        self._bars.update(self._bar, completed=share, note=note)
        self._draw()
        if not self._live and time.monotonic() - self._last_line > LINE_SECONDS:
            self._last_line = time.monotonic()
            self._print(note)
