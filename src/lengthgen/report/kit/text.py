"""Sets a table as text. Users' text is never read as markup."""

from rich import box
from rich.console import Console
from rich.table import Table as Grid
from rich.text import Text

from lengthgen.report.kit.tables import Table

PIPE_WIDTH = 100_000
"""Where there is no terminal, each row stays on one line."""


def as_text(table: Table, console: Console | None = None) -> str:
    """The title, the rows and the note, in the console's width and styles, or else with none."""
    console = console or Console(width=PIPE_WIDTH, color_system=None, force_jupyter=False)
    grid = Grid(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for column, name in enumerate(table.header):
        grid.add_column(Text(name), justify="left" if column in table.words else "right", overflow="fold")
    for row in table.rows:
        grid.add_row(*map(Text, row))
    with console.capture() as captured:
        console.print(Text(table.title, style="bold"))
        console.print(grid)
        if table.note:
            console.print(Text(table.note, style="dim"), width=min(console.width, 110))
    return "\n".join(line.rstrip() for line in captured.get().splitlines())  # rich pads the lines
