"""The records that a study stores, as plain data."""

from dataclasses import asdict, dataclass, field
from typing import Any, Literal, Self


@dataclass
class Mistake:
    """A wrong response, up to its first wrong token."""

    prompt: str
    agreed: str
    expected: str
    written: str
    place: int
    of: int
    hard: bool


@dataclass
class PositionBin:
    """The mean loss of predictions made after seeing from `first` to `last` tokens."""

    first: int
    last: int
    loss: float
    tokens: int


@dataclass
class LengthScores:
    """One model's scores at one length."""

    length: int
    second_length: int | None = None
    metrics: dict[str, float] = field(default_factory=dict)
    examples: dict[str, int] = field(default_factory=dict)
    out_of_range: str | None = None
    """Why the model cannot take this length at all."""
    baseline: float | None = None
    """The headline metric of a model that ignores context."""
    mistakes: list[Mistake] = field(default_factory=list)
    positions: list[PositionBin] = field(default_factory=list)
    diagnosis: dict[str, Any] | None = None

    def add(self, metric: str, value: float, examples: int) -> None:
        self.metrics[metric], self.examples[metric] = value, examples

    @classmethod
    def read(cls, record: dict[str, Any]) -> Self:
        cell = cls(**record)
        cell.mistakes = [Mistake(**entry) for entry in record["mistakes"]]
        cell.positions = [PositionBin(**entry) for entry in record["positions"]]
        return cell


@dataclass
class RunScores:
    """All that was measured on one run under one set of evaluation settings."""

    settings: dict[str, Any]
    cells: dict[tuple[int, int | None], LengthScores] = field(default_factory=dict)
    certificate: dict[str, Any] | None = None

    def dump(self) -> dict[str, Any]:
        cells = sorted(self.cells.values(), key=lambda cell: (cell.second_length or 0, cell.length))
        return {"settings": self.settings, "cells": list(map(asdict, cells)), "certificate": self.certificate}

    @classmethod
    def read(cls, record: dict[str, Any]) -> Self:
        cells = {(cell.length, cell.second_length): cell for cell in map(LengthScores.read, record["cells"])}
        return cls(record["settings"], cells, record["certificate"])


RunState = Literal["waiting", "queued", "training", "evaluating", "stopped", "done", "diverged", "failed"]


@dataclass
class RunStatus:
    """Where a run stands."""

    state: RunState = "waiting"
    step: int = 0
    loss: float | None = None
    seconds: float = 0.0
    """Spent training so far."""
    detail: str = ""
    """The cause of a failure, or what is being scored."""

    @property
    def ended(self) -> bool:
        return self.state in ("done", "diverged", "failed")
