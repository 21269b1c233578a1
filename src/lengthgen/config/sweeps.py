"""Reads the grids of `sweep` and `tune.space`: tables of keys, each with a list of values."""

from collections.abc import Mapping
from functools import reduce
from math import prod
from typing import Any

from lengthgen.config.options import OptionTable, leaves, merge, nest
from lengthgen.errors import InputError

MOST_METHODS = 1000
Point = dict[str, Any]
"""One value for each dotted key of a grid."""


class Grid:
    """Every combination of some keys' values. They are numbered with the last key changing fastest."""

    def __init__(self, table: Any) -> None:
        if not isinstance(table, dict):
            raise InputError("expected a table of keys, each with a list of values")
        self.axes: dict[str, list[Any]] = {".".join(key): values for key, values in leaves(table)}
        for key, values in self.axes.items():
            if not isinstance(values, list) or not values:
                raise InputError("expected a list of values", key)
            if len(set(map(label, values))) < len(values):
                raise InputError("lists a value twice", key)
        self.size = prod(map(len, self.axes.values()))

    def point(self, number: int) -> Point:
        values = {}
        for key in reversed(self.axes):
            number, place = divmod(number, len(self.axes[key]))
            values[key] = self.axes[key][place]
        return {key: values[key] for key in self.axes}


def expand_sweep(name: str, sweep: Any) -> dict[str, Point]:
    """Make a method for each combination of values: its name, and the values that make it."""
    if (grid := Grid(sweep)).size > MOST_METHODS:
        raise InputError(f"gives {grid.size:,} methods; the most is {MOST_METHODS:,}")
    return {name_at(name, point): point for point in map(grid.point, range(grid.size))}


def name_at(name: str, point: Point) -> str:
    """A method's name with its values, as in `rope layers=2`."""
    short = len({key.rpartition(".")[2] for key in point}) == len(point)
    return " ".join(
        [name, *(f"{key.rpartition('.')[2] if short else key}={label(value)}" for key, value in point.items())]
    )


def changed(table: OptionTable, point: Mapping[str, Any]) -> OptionTable:
    """A method's table with these values in place of its own."""
    return reduce(merge, (nest(tuple(key.split(".")), value) for key, value in point.items()), table)


def label(value: Any) -> str:
    if isinstance(value, dict):
        return ",".join(label(item) if key == "kind" else f"{key}:{label(item)}" for key, item in value.items())
    if isinstance(value, list):
        return "+".join(label(item) or "{}" for item in value)
    return str(value).lower() if isinstance(value, bool) else str(value)
