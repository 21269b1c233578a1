"""The unit of work that a study hands to whatever carries out its runs."""

from dataclasses import dataclass


@dataclass
class RunRequest:
    """Asks for one run to be trained, and measured under each of these methods."""

    run: str
    methods: list[str]
    steps: int
