"""The unit of work that a study hands to whatever carries out its runs."""

from dataclasses import dataclass


@dataclass
class RunRequest:
    """A run to carry out."""

    run: str
    methods: list[str]
    steps: int
