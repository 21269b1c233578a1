"""A forecast as Python values: what `lengthgen.forecast` returns."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from lengthgen.report.forecasts import sentence, unchecked
from lengthgen.store.forecast_records import BreakingPoint, Causes, MethodForecast
from lengthgen.store.records import dump_record


@dataclass(repr=False)
class Forecast:
    """What stand-ins say of long inputs. No number here was measured on one."""

    source: str
    methods: dict[str, MethodForecast]
    """For a study, the medians over each method's seeds, with the break and the causes of the seed in the middle."""
    runs: dict[str, dict[str, MethodForecast]] = field(default_factory=dict)
    """For a study, each method's forecast for each of its runs."""
    refused: dict[str, str] = field(default_factory=dict)
    """The reason for each method that has no forecast."""
    notices: list[str] = field(default_factory=list)
    report: Path | None = None
    """The page with the figures, if a folder was given."""

    @property
    def rows(self) -> list[dict[str, Any]]:
        """One for each `method`, `length` and `metric`, with the `value` and its interval from `low` to `high`."""
        return [
            {"method": name, **dump_record(estimate)}
            for name, own in self.methods.items()
            for estimate in own.estimates
        ]

    @property
    def breaks(self) -> dict[str, BreakingPoint]:
        """The length from which each method fails, with its interval."""
        return {name: own.breaks for name, own in self.methods.items()}

    @property
    def causes(self) -> dict[str, Causes]:
        """For each method, the harm of new distances and of more keys, and the heads that give way."""
        return {name: own.causes for name, own in self.methods.items() if own.causes is not None}

    @property
    def remarks(self) -> list[str]:
        """The notices, and then a sentence for each method that was refused."""
        return [*self.notices, *(f"{name} has no forecast: {reason}" for name, reason in self.refused.items())]

    def dump(self) -> dict[str, Any]:
        """The forecast as plain data, which `--json` prints."""
        shown = ("source", "rows", "breaks", "causes", "runs", "refused", "report")
        data = {"kind": "forecast"} | {key: getattr(self, key) for key in shown}
        notices = [*self.notices, *unchecked(self.methods)]
        out_of_range = {name: own.out_of_range for name, own in self.methods.items() if own.out_of_range}
        return dump_record(data | {"notices": notices, "out_of_range": out_of_range})

    def __repr__(self) -> str:
        lines = [f"{name}: {sentence(own)}" for name, own in self.methods.items()]
        lines += [f"{name}: no forecast, since {reason}" for name, reason in self.refused.items()]
        return "\n".join([f"Forecast for {self.source}, from short inputs alone", *lines, *unchecked(self.methods)])
