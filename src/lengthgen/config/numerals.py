"""Refuses numbers whose commas or points could be read in two ways."""

import re

from lengthgen.errors import InputError

_GROUPED = re.compile(r"(?<![\w.])[0-9]{1,3}(?:,[0-9]{3})+(?![\w.])")
_LEADING_ZERO = re.compile(r"(?<![\w.])([0-9]+)[, \u00a0\u202f]+(0[0-9]+)")


class PointedNumber(float):
    """A number that was written like 10.000, which is ten to some people and ten thousand to others."""


def read_float(text: str) -> float:
    """Read a TOML float. Where a whole number is wanted, a `PointedNumber` is refused."""
    return PointedNumber(text) if re.fullmatch(r"[1-9][0-9]{0,2}\.000", text) else float(text)


def refuse_pointed(value: object) -> None:
    if isinstance(value, str) and re.fullmatch(r"\s*[0-9]+\.000\s*", value):
        value = read_float(value.strip())
    if isinstance(value, PointedNumber):
        raise InputError(f"{value:.3f} could be {value:.0f} or {value * 1000:.0f}. Write the one that you mean.")


def refuse_thousands(text: str) -> None:
    """Refuse a list of numbers in which a comma may as well separate thousands.

    `100,200` is a list. `4,096` is not, since no number starts with a zero, and `16,384` is unclear, since it is a
    usual length: a power of two times 1, 3 or 5, or one from 1,500 to 9,500.
    Brackets or a space after the comma make a list of it.
    """
    bracketed = re.fullmatch(r"\s*\[[^ ]*\]\s*", text)
    for match in _GROUPED.finditer(text):
        groups = match[0].split(",")
        for start, stop in ((a, b) for a in range(len(groups)) for b in (a + 3, a + 2) if b <= len(groups)):
            parts = groups[start:stop]
            whole = int("".join(parts))
            usual = (
                whole >= 1024
                and (whole // (whole & -whole) in (1, 3, 5) or whole in range(1500, 10_000, 1000))
                and not bracketed
            )
            if parts[0][0] != "0" and (usual or any(part[0] == "0" for part in parts)):
                raise _two_readings(",".join(parts), str(whole), parts)
    if found := _LEADING_ZERO.search(text):
        joined = f"0.{found[2]}" if found[1] == "0" else found[1] + found[2]
        raise _two_readings(found[0], joined, [found[1], found[2]])


def split_numbers(text: str) -> list[str]:
    """Split a flag's list of numbers at its commas and spaces."""
    refuse_thousands(text)
    return text.strip("[] ").replace(",", " ").split()


def _two_readings(written: str, one: str, parts: list[str]) -> InputError:
    several = [str(int(part)) for part in parts]
    return InputError(
        f'"{written}" could be the one number {one}, or {" and ".join(several)}. Write {one}, or [{",".join(several)}].'
    )
