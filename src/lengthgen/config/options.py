"""Reads, merges and walks nested tables of options, and refuses numbers that could be read in two ways."""

import os
import re
import tomllib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import pairwise
from typing import Any

from lengthgen.errors import InputError, shorten, suggest, under

OptionTable = dict[str, Any]
Key = tuple[str, ...]
MOST_LEVELS = 32
"""How deep keys and lists may be nested."""
_WITH_KIND = ("task", "ids", "encoding", "pattern", "weighting", "scaling", "model", "optimizer")
"""The keys whose value may be a bare kind, which stands for a table with that `kind`."""
_MOST_ITEMS = 100_000
_LARGEST_STEP = 3
_LARGEST_MULTIPLE = 16
_DEEP_KEY = re.compile(rf"""(?:\.[ \t]*(?:[\w-]++|"[^"\n]*+"|'[^'\n]*+')[ \t]*){{{MOST_LEVELS}}}""")
_NUMBER_LIST = re.compile(r"\[?\s*[0-9][0-9.ekm_]*\s*(,\s*[0-9][0-9.ekm_]*\s*)+\]?|\[[0-9.]+[km]\]")
_GROUPED = re.compile(r"(?<![\w.])[0-9]{1,3}(?:,[0-9]{3})+(?![\w.])")
_LEADING_ZERO = re.compile(r"(?<![\w.])([0-9]+)[, \u00a0\u202f]+(0[0-9]+)")
_TOO_DEEP = f"keys and lists may be nested at most {MOST_LEVELS} deep"


def parse_toml(text: str) -> OptionTable:
    """Read TOML, or raise a `ValueError`."""
    if _DEEP_KEY.search(text):  # tomllib's time grows with the square of a key's depth
        raise InputError(_TOO_DEEP)
    try:
        return plain(tomllib.loads(text, parse_float=_read_float))
    except RecursionError:
        raise InputError(_TOO_DEEP) from None


def plain(value: Any, levels: int = MOST_LEVELS) -> Any:
    """Turn Python's values into those of a study file: tuples and arrays into lists, and paths into text."""
    if levels < 0:
        raise InputError(_TOO_DEEP)
    if isinstance(value, Mapping):
        return {str(key): plain(item, levels - 1) for key, item in value.items()}
    if isinstance(value, range) and value[_MOST_ITEMS:]:  # `len` overflows on a huge range
        raise InputError(f"a range may have at most {_MOST_ITEMS:,} numbers")
    if isinstance(value, list | tuple | range):
        return [plain(item, levels - 1) for item in value]
    if isinstance(value, type):
        raise InputError(f'a study names a class by its file, as in "my_file.py:{value.__name__}"')
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    return value.tolist() if hasattr(value, "tolist") else value


def merge(base: Any, change: Any, name: str = "") -> Any:
    """Apply a change to a table of options, key by key. A bare kind counts as a table.

    `name` is the key that holds both values.
    """
    if isinstance(base, str) and isinstance(change, dict):
        base = {"kind": base}
    if isinstance(change, str) and isinstance(base, dict) and ("kind" in base or name in _WITH_KIND):
        change = {"kind": change}
    if name == "encoding" and isinstance(change, list) and isinstance(base, dict) and base and "kind" not in base:
        raise InputError(f"{', '.join(base)} cannot apply to a list of encodings; put it in an entry of the list", name)
    if not (isinstance(base, dict) and isinstance(change, dict)):
        return change
    if name == "shifts" and not change:  # an empty table is the way to turn off the shifted tests
        return change
    # Another kind starts afresh, except for the task and the model, whose sizes must not vanish in silence.
    other_kind = "kind" in base and change.get("kind", base["kind"]) != base["kind"]
    if other_kind and name not in ("task", "model"):
        return change
    return base | {key: merge(base.get(key), value, key) for key, value in change.items()}


def nest(key: Key, value: Any) -> OptionTable:
    """Build the table that holds `value` under a dotted key."""
    if len(key) > MOST_LEVELS:
        raise InputError(_TOO_DEEP)
    return {key[0]: nest(key[1:], value) if key[1:] else value}


def leaves(table: OptionTable, above: Key = ()) -> Iterator[tuple[Key, Any]]:
    """Yield the key and the value of everything in a nested table that is not itself a table."""
    for name, value in table.items():
        if isinstance(value, dict) and value:
            yield from leaves(value, (*above, name))
        else:
            yield (*above, name), value


def has(table: Any, key: Key) -> bool:
    """Whether a nested table holds a key. A bare kind counts as a table."""
    if isinstance(table, str) and key == ("kind",):
        return True
    return not key or (isinstance(table, dict) and key[0] in table and has(table[key[0]], key[1:]))


def read_override(text: str) -> OptionTable:
    """Read `KEY=VALUE` as a table. VALUE is TOML, but since shells strip quotes, a bare word or `1,2,3` will do."""
    match = re.fullmatch(r"""((?:"[^"]*"|'[^']*'|[^="'])+)=(.*)""", text, re.DOTALL)
    if match is None:
        raise InputError(f"{shorten(text)!r} is not an override. Write KEY=VALUE, as in train.steps=500.")
    key = _read_key(match[1])
    value = match[2].strip()
    if re.fullmatch(r"[][0-9.ekm_,\s]+", value):
        with under(".".join(key)):
            _refuse_thousands(value)
    if _NUMBER_LIST.fullmatch(value):  # TOML needs the brackets, and quotes around 4k
        value = "[" + re.sub(r"([0-9.]+[km])", r'"\1"', value.strip("[]")) + "]"
    try:
        return nest(key, parse_toml(f"value = {value}")["value"])
    except ValueError as error:
        if not value or value[0] in "[{\"'":  # this was meant as TOML, and is no bare word
            raise InputError(f"the override {shorten(text)!r} has no valid TOML value: {error}") from None
        return nest(key, {"true": True, "false": False}.get(value.lower(), value))


def _read_key(text: str) -> Key:
    """Read a dotted key as TOML does, so that a part in quotes may hold a dot."""
    try:
        ((key, _),) = leaves(parse_toml(f"{text} = 0"))
    except InputError as error:
        raise InputError(error.reason, shorten(text)) from None
    except ValueError:
        raise InputError(f"{shorten(text)!r} is not a key. Write KEY=VALUE, as in train.steps=500.") from None
    return key


def check_keys(table: Iterable[str], known: Sequence[str]) -> None:
    """Refuse a table that has a key which is not known."""
    unknown = [key for key in table if key not in known]
    if unknown:
        raise InputError(f"unknown key. {suggest(unknown[0], known)}", unknown[0])


class _PointedNumber(float):
    """A number that was written like 10.000, which is ten to some people and ten thousand to others."""


def _read_float(text: str) -> float:
    """Read a TOML float, and mark it if its point may as well separate thousands."""
    return _PointedNumber(text) if re.fullmatch(r"[1-9][0-9]{0,2}\.000", text) else float(text)


def refuse_pointed(value: object) -> None:
    """Refuse a value such as 10.000 where a whole number is wanted."""
    if isinstance(value, str) and re.fullmatch(r"\s*[0-9]+\.000\s*", value):
        value = _read_float(value.strip())
    if isinstance(value, _PointedNumber):
        raise InputError(f"{value:.3f} could be {value:.0f} or {value * 1000:.0f}. Write the one that you mean.")


def _refuse_thousands(text: str) -> None:
    """Refuse a list of numbers in which a comma may as well separate thousands.

    Such a comma makes a list only if the numbers around it are a usual step. So `64,256` is a list, and `12,800` is
    unclear. Brackets or a space after the comma make a list of that too.
    """
    bracketed = re.fullmatch(r"\s*\[[^ ]*\]\s*", text)
    for grouped in _GROUPED.findall(text):
        groups = grouped.split(",")
        if not groups[0].startswith("0") and any(group.startswith("0") for group in groups):
            raise _two_readings(grouped, "".join(groups), groups)
        for before, after in pairwise(groups):
            if not bracketed and int(before) and not _is_usual_step(int(before), int(after)):
                raise _two_readings(f"{before},{after}", before + after, [before, after])
    match = _LEADING_ZERO.search(text)
    if match:
        joined = f"0.{match[2]}" if match[1] == "0" else match[1] + match[2]
        raise _two_readings(match[0], joined, [match[1], match[2]])


def _is_usual_step(before: int, after: int) -> bool:
    """Whether a list rises by a factor of at most 3, or by a whole factor of at most 16.

    Larger limits would split usual lengths: 49,152 rises by 3.1, and 16,384 by 24.
    """
    largest = _LARGEST_MULTIPLE if after % before == 0 else _LARGEST_STEP
    return before < after <= largest * before


def split_numbers(text: str) -> list[str]:
    """Split a flag's list of numbers at its commas and spaces."""
    _refuse_thousands(text)
    return text.strip("[] ").replace(",", " ").split()


def _two_readings(written: str, one: str, parts: list[str]) -> InputError:
    several = [str(int(part)) for part in parts]
    return InputError(
        f'"{written}" could be the one number {one}, or {" and ".join(several)}. Write {one}, or [{",".join(several)}].'
    )
