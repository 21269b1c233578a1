"""Expands a `sweep` table into one method for each combination of its values."""

from itertools import product
from math import prod
from typing import Any

from lengthgen.errors import InputError
from lengthgen.options import OptionTable, leaves, nest

MOST_METHODS = 1000


def expand_sweep(name: str, sweep: Any) -> dict[str, list[OptionTable]]:
    """Make a method for each combination of values: its name, and the changes that make it."""
    if not isinstance(sweep, dict):
        raise InputError("expected a table of keys, each with a list of values", "sweep")
    axes = {tuple(".".join(key).split(".")): values for key, values in leaves(sweep)}
    for key, values in axes.items():
        if not isinstance(values, list) or not values:
            raise InputError("expected a list of values", ".".join(("sweep", *key)))
    if (count := prod(map(len, axes.values()))) > MOST_METHODS:
        raise InputError(f"gives {count:,} methods; the most is {MOST_METHODS:,}", "sweep")
    short = len({key[-1] for key in axes}) == len(axes)
    methods = {}
    for values in product(*axes.values()):
        pairs = list(zip(axes, values, strict=True))
        labels = [f"{key[-1] if short else '.'.join(key)}={_label(value)}" for key, value in pairs]
        methods[" ".join([name, *labels])] = [nest(key, value) for key, value in pairs]
    if len(methods) < count:
        raise InputError("lists a value twice", "sweep")
    return methods


def _label(value: Any) -> str:
    if isinstance(value, dict):
        return ",".join(_label(item) if key == "kind" else f"{key}:{_label(item)}" for key, item in value.items())
    if isinstance(value, list):
        return "+".join(map(_label, value))
    return str(value).lower() if isinstance(value, bool) else str(value)
