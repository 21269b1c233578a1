"""The result of a failed check, which is the same for every check of a user's class."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Fault:
    """A check that failed, and why. `pattern` names the attention pattern, if the check runs under several."""

    check: str
    reason: str
    pattern: str | None = None


class Violation(Exception):
    """Ends one check with a reason. The function that runs the checks catches it, and returns a `Fault`."""


def fault_message(subject: str, fault: Fault) -> str:
    """Tell the user that `subject`, which names their class, has this fault."""
    return f'{subject} fails the check "{fault.check}": {fault.reason}'
