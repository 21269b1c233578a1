"""Numbers as arrays (batch, digits), lowest digit first, and as people type them.

Python's integers are never used for whole numbers: turning them into text is limited to 4,300 digits.
"""

import re

import numpy as np
from numpy.random import Generator

from lengthgen.config.spec import MAX_LENGTH
from lengthgen.errors import InputError, shorten

_SEPARATORS = ",_'’ \u00a0\u2009\u202f"
_PLAIN = re.compile(r"[0-9]+")


def length_mask(counts: np.ndarray, width: int) -> np.ndarray:
    """Mark each row's first `counts` columns, as (batch, width)."""
    return np.arange(width) < counts[:, None]


def draw(rng: Generator, counts: np.ndarray, width: int, leading_zeros: bool = False) -> np.ndarray:
    """Draw uniform numbers of exactly `counts` digits. Zero counts as a number of one digit."""
    digits = rng.integers(0, 10, (len(counts), width)) * length_mask(counts, width)
    if not leading_zeros:
        digits[np.arange(len(counts)), counts - 1] = rng.integers(counts > 1, 10)
    return digits


def count_digits(digits: np.ndarray) -> np.ndarray:
    """How many digits each number has without leading zeros."""
    return np.maximum(((digits > 0) * np.arange(1, digits.shape[-1] + 1)).max(-1), 1)


def pad_digits(digits: np.ndarray, width: int) -> np.ndarray:
    """Add leading zeros, up to `width` digits."""
    out = np.zeros((*digits.shape[:-1], width), digits.dtype)
    out[..., : digits.shape[-1]] = digits
    return out


def propagate_carries(columns: np.ndarray) -> np.ndarray:
    """The digits of the number whose columns hold these totals. The top columns must leave room."""
    while columns.max() > 18:
        carry, columns = np.divmod(columns, 10)
        columns[..., 1:] += carry[..., :-1]
    # A column of 9 passes on the carry it gets, so each carry is set by the nearest other column below.
    decisive = np.maximum.accumulate(np.where(columns != 9, np.arange(columns.shape[-1]), 0), axis=-1)
    carry = np.take_along_axis(columns > 9, decisive, -1)
    digits = columns.copy()
    digits[..., 1:] += carry[..., :-1]
    return digits % 10


def to_array(text: str) -> np.ndarray:
    """Turn a string of ASCII digits into a (1, n) array in the same order."""
    return np.frombuffer(text.encode("ascii"), np.uint8)[None].astype(np.int64) - ord("0")


def strip_problem(problem: str) -> str:
    """Strip a typed problem of a byte-order mark, outer spaces and a final equals sign."""
    text = problem.removeprefix("\ufeff").strip().removesuffix("=").strip()
    if len(text) > 3 * MAX_LENGTH:
        raise InputError(f"the problem has {len(text):,} characters; the most is {3 * MAX_LENGTH:,}")
    return text


def read_operands(problem: str, signs: str, example: str, count: int | None = 2) -> list[np.ndarray]:
    """Read the whole numbers between any of `signs`, each as (1, digits) without leading zeros."""
    parts = re.split(f"[{re.escape(signs)}]", strip_problem(problem))
    if len(parts) < 2 or len(parts) != (count or len(parts)):
        wanted = "two" if count else "two or more"
        raise InputError(
            f'expected {wanted} whole numbers joined by "{signs[0]}", as in {example}, not {shorten(problem)!r}'
        )
    operands = (check_length(strip_zeros(_read_number(part.strip()))) for part in parts)
    return [to_array(operand)[:, ::-1] for operand in operands]


def read_string(problem: str, symbols: str) -> str:
    """Read a typed string of these symbols, which may have spaces between them."""
    text = "".join(strip_problem(problem).split())
    if not text or set(text) - set(symbols):
        raise InputError(f"expected a string of the symbols {symbols}, not {shorten(problem)!r}")
    return check_length(text)


def check_length(digits: str) -> str:
    """Refuse a typed number or string that is longer than any test may be."""
    if len(digits) > MAX_LENGTH:
        raise InputError(f"the problem has a length of {len(digits):,}; the most is {MAX_LENGTH:,}")
    return digits


def _read_number(text: str) -> str:
    """The digits of a whole number, which may be grouped as in 1,234,567 or 12,34,567."""
    if _PLAIN.fullmatch(text):
        return text
    if not text:
        raise InputError("a number is missing beside the sign")
    strange = re.search(f"[^0-9{_SEPARATORS}]", text)
    if strange:
        raise InputError(
            f"{shorten(text)!r} holds {strange[0]!r}. Only whole numbers of 0 or more are taken, in the digits 0-9."
        )
    mark = next(character for character in text if character in _SEPARATORS)
    head, *middle, tail = text.split(mark)
    digits = text.replace(mark, "")
    sizes = {len(group) for group in middle}
    thousands = 1 <= len(head) <= 3 and sizes <= {3}
    lakhs = 1 <= len(head) <= 2 and sizes == {2} and mark == ","
    if not ((thousands or lakhs) and len(tail) == 3 and _PLAIN.fullmatch(digits)):
        raise InputError(f"{shorten(text)!r} is not grouped in thousands, so it could mean several things")
    if head.startswith("0"):
        decimal = f"{int(head)}.{digits[len(head) :]}"
        raise InputError(
            f"{shorten(text)!r} could be the fraction {shorten(decimal)} or the whole number "
            f"{shorten(strip_zeros(digits))}. Only whole numbers are taken: write it without its leading zero."
        )
    return digits


def strip_zeros(digits: str) -> str:
    """Drop the leading zeros of a number that is written highest digit first."""
    return digits.lstrip("0") or digits[:1]
