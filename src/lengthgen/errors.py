"""Errors that are the user's to fix, and helpers for wording them."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches
from importlib.util import find_spec


class InputError(ValueError):
    """An error in the user's input. `key` is the dotted path of the setting at fault, if there is one."""

    def __init__(self, reason: str, key: str = "") -> None:
        super().__init__(f"{key}: {reason}" if key else reason)
        self.reason = reason
        self.key = key


class OutOfRangeError(InputError):
    """An error for an input that needs IDs that the method does not have, such as rows past a learned table."""


class HiddenKeyError(InputError):
    """An error for a hook through which a key that the pattern hides would change the output."""


class NoRuleError(InputError):
    """An error for pairs that no local rule fits."""


class DamagedError(InputError):
    """An error for a stored file that no longer holds what was written to it."""


@contextmanager
def under(key: str) -> Iterator[None]:
    """Prefix `key` to the path of any input error raised inside."""
    try:
        yield
    except InputError as error:
        raise type(error)(error.reason, f"{key}.{error.key}" if error.key else key) from error.__cause__


def require_extra(module: str, extra: str, purpose: str) -> None:
    """Refuse to go on, and say what to install, if the module of an optional extra is missing."""
    if find_spec(module) is None:
        raise InputError(f'{purpose} needs the `{extra}` extra. In a clone of lengthgen, run: pip install ".[{extra}]"')


def suggest(word: str, known: Iterable[str]) -> str:
    """A sentence that points to the nearest known word, or lists them all."""
    known = list(known)
    near = get_close_matches(word.lower(), known, n=1)
    if near:
        return f'Did you mean "{near[0]}"?'
    return f"Choose from: {', '.join(known)}." if known else "There are none to choose from."


def shorten(text: str, most: int = 60) -> str:
    """Cut the middle out of a long text."""
    return text if len(text) <= most else f"{text[: most // 2]}…{text[-(most // 2) :]}"


def describe(error: BaseException) -> str:
    """Write an exception as one line."""
    return f"{type(error).__name__}: {' '.join(str(error).split())}".removesuffix(": ")
