"""A finished probe's stored results, and the comparisons that the report makes."""

import math
from collections import defaultdict
from collections.abc import Iterator
from statistics import fmean
from typing import Any, NamedTuple

from lengthgen.errors import InputError
from lengthgen.stats import Interval, mean_interval
from lengthgen.store.folders import ProbeFolder


class RetrievalAnswer(NamedTuple):
    task: str
    trial: int
    depth: int
    right: bool
    with_needle: float
    without_needle: float
    """Log-probabilities of the answer."""

    @property
    def gain(self) -> float:
        return self.with_needle - self.without_needle


class ProbeResult:
    def __init__(self, folder: ProbeFolder) -> None:
        self.record = record = folder.manifest()
        if "results" not in record:
            raise InputError(f"the probe in {folder.path} has not finished. Run its command again to go on.")
        self.methods: list[str] = record["shown"]
        self.lengths: list[int] = record["lengths"]
        self.trained: int = record["trained"]
        self.reference: int = record["reference"]
        self.chosen: str | None = record["chosen"]
        self._results: dict[tuple[str, str, int], list[dict[str, Any]]] = defaultdict(list)
        self.out_of_range: dict[tuple[str, int], str] = {}
        for result in record["results"]:
            if "out_of_range" in result:
                self.out_of_range[result["method"], result["length"]] = result["out_of_range"]
            else:
                self._results[result["measure"], result["method"], result["length"]].append(result)

    def results(self, measure: str, method: str, length: int) -> list[dict[str, Any]]:
        return self._results.get((measure, method, length), [])

    def lengths_of(self, measure: str) -> list[int]:
        return sorted({length for kind, _, length in self._results if kind == measure})

    def losses(self, method: str, length: int, measure: str = "loss") -> list[float]:
        """One for each passage. NaN, as from an overflow in 16 bits, counts as infinite."""
        found = [result["loss"] for result in self.results(measure, method, length)]
        return [math.inf if math.isnan(loss) else loss for loss in found]

    def loss(self, method: str, length: int, measure: str = "loss") -> float | None:
        return fmean(found) if (found := self.losses(method, length, measure)) else None

    def saving(self, new: tuple[str, int], old: tuple[str, int]) -> Interval | None:
        """How much lower the loss is under `new` than under `old`, paired by passage."""
        after, before = self.losses(*new), self.losses(*old)
        if not (after and before and all(map(math.isfinite, after + before))):
            return None
        return mean_interval([a - b for a, b in zip(before, after, strict=True)])

    def gain(self, method: str, length: int) -> Interval | None:
        """Over truncation."""
        return self.saving((method, length), ("truncate", length))

    def short_cost(self, method: str) -> Interval | None:
        return self.saving(("stock", self.reference), (method, self.reference))

    def answers(self, method: str, length: int) -> Iterator[RetrievalAnswer]:
        pairs = zip(self.results("retrieval", method, length), self.results("control", method, length), strict=True)
        for found, control in pairs:
            columns = (found["depths"], found["right"], found["log_probability"], control["log_probability"])
            yield from (
                RetrievalAnswer(found["task"], found["trial"], *values) for values in zip(*columns, strict=True)
            )

    def positions(self, method: str) -> tuple[int, list[dict[str, Any]]]:
        """The length of the input that has a loss by position, and its bins, averaged over passages."""
        for length in reversed(self.lengths_of("loss")):
            if curves := [found["positions"] for found in self.results("loss", method, length) if found["positions"]]:
                return length, [
                    same[0] | {"loss": fmean(p["loss"] for p in same), "tokens": sum(p["tokens"] for p in same)}
                    for same in zip(*curves, strict=True)
                ]
        return 0, []
