"""Checks the classes and the data that users bring."""

from lengthgen.errors import describe

Faults = dict[str, str]
"""Why each check that failed did so, by the check's name."""


class Violation(Exception):
    """Ends one check with a reason, which the function that runs the checks catches."""


def reason_for(error: Exception) -> str:
    """Say why a check has failed. A user's code may raise anything."""
    return str(error) if isinstance(error, Violation) else f"it raised {describe(error)}"
