"""Refuses numbers whose commas or points could be read in two ways."""

import re
from collections.abc import Iterator
from itertools import product

from lengthgen.errors import InputError

_GROUPED = re.compile(r"(?<![\w.])[0-9]{1,3}(?:,[0-9]{3})+(?![\w.])")
_LEADING_ZERO = re.compile(r"(?<![\w.])([0-9]+)[, \u00a0\u202f]+(0[0-9]+)")


class PointedNumber(float):
    """A number that was written like 10.000, which is ten to some people and ten thousand to others."""


def read_float(text: str) -> float:
    """Read a TOML float, and mark it if its point may as well separate thousands."""
    return PointedNumber(text) if re.fullmatch(r"[1-9][0-9]{0,2}\.000", text) else float(text)


def refuse_pointed(value: object) -> None:
    """Refuse a value such as 10.000 where a whole number is wanted."""
    if isinstance(value, str) and re.fullmatch(r"\s*[0-9]+\.000\s*", value):
        value = read_float(value.strip())
    if isinstance(value, PointedNumber):
        raise InputError(f"{value:.3f} could be {value:.0f} or {value * 1000:.0f}. Write the one that you mean.")


def refuse_thousands(text: str) -> None:
    """Refuse a list of numbers in which a comma may as well separate thousands.

    `100,200` is a list. `4,096` is not, since no number starts with a zero. `16,384` is unclear, since it is a usual
    length, and brackets or a space after the comma make a list of it.
    """
    bracketed = re.fullmatch(r"\s*\[[^ ]*\]\s*", text)
    for parts in _possible_thousands(text):
        whole = int("".join(parts))
        if any(part.startswith("0") for part in parts) or (_is_usual_length(whole) and not bracketed):
            raise _two_readings(",".join(parts), str(whole), parts)
    match = _LEADING_ZERO.search(text)
    if match:
        joined = f"0.{match[2]}" if match[1] == "0" else match[1] + match[2]
        raise _two_readings(match[0], joined, [match[1], match[2]])


def _possible_thousands(text: str) -> Iterator[list[str]]:
    """Yield each run of three or two groups of digits that could be one number."""
    for match in _GROUPED.finditer(text):
        groups = match[0].split(",")
        for start, size in product(range(len(groups)), (3, 2)):
            if start + size <= len(groups) and not groups[start].startswith("0"):
                yield groups[start : start + size]


def _is_usual_length(number: int) -> bool:
    """Whether a number from 1,024 up is a power of two times 1, 3 or 5, or is one of 1,500, 2,500, … 9,500."""
    odd_part = number // (number & -number)
    return number >= 1024 and (odd_part in (1, 3, 5) or number in range(1500, 10_000, 1000))


def split_numbers(text: str) -> list[str]:
    """Split a flag's list of numbers at its commas and spaces."""
    refuse_thousands(text)
    return text.strip("[] ").replace(",", " ").split()


def _two_readings(written: str, one: str, parts: list[str]) -> InputError:
    several = [str(int(part)) for part in parts]
    return InputError(
        f'"{written}" could be the one number {one}, or {" and ".join(several)}. Write {one}, or [{",".join(several)}].'
    )
