"""Reads `[suite]`: named tasks with their own settings, on each of which every method runs."""

from typing import Any, NamedTuple

from lengthgen.config.options import OptionTable, check_keys, has
from lengthgen.errors import InputError, shorten, suggest, under

_KEYS = ("task", "model", "train", "eval", "tune", "caption")


class SuiteEntry(NamedTuple):
    """One task of a suite. A study without a suite has one entry, with no name and no keys."""

    name: str
    table: OptionTable


NO_SUITE = SuiteEntry("", {})


def read_suite(table: OptionTable, written: OptionTable) -> list[SuiteEntry]:
    """List the entries of a study's suite. `written` is the study without its overrides."""
    if "suite" not in table:
        return [NO_SUITE]
    if not isinstance(suite := table["suite"], dict) or not suite:
        raise InputError('expected at least one entry, such as [suite.copy] with task.kind = "copy"', "suite")
    for name, own in suite.items():
        with under(f"suite.{name}"):
            check_named_table(name, own, '{ task = "copy" }')
            if not has(written, ("suite", name)) and "task" not in own:
                raise InputError(f"the suite has no such entry. {suggest(name, written.get('suite', {}))}")
            if name in table["methods"]:
                raise InputError("a method has this name too, so `--methods` could not tell them apart")
            check_keys(own, _KEYS)
    return [SuiteEntry(name, own) for name, own in suite.items()]


def check_named_table(name: str, own: Any, example: str) -> None:
    """Refuse a method or an entry that is no table, or whose name could not be shown."""
    if not isinstance(own, dict):
        raise InputError(f"expected a table, such as {example}, not {shorten(repr(own))}")
    if not name.strip() or not name.isprintable() or len(name) > 200:
        raise InputError("a name must have 1 to 200 printable characters")
