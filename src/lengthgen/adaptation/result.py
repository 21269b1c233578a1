"""A finished adaptation: its scores beside the source's, and the verdict."""

import math
from pathlib import Path
from statistics import fmean
from typing import Any

from lengthgen.probe.quizzes.quiz import LEAST_SHORT_SCORE
from lengthgen.probe.report.choice import KEPT, WORTH_EXTENDING
from lengthgen.stats import Interval, bounded_difference, mean_interval, share_interval
from lengthgen.store.adaptation_records import AdaptationRecord, ContextScore, Examinee
from lengthgen.store.files import read_versioned
from lengthgen.store.records import load_record

RECORD = "adapt.json"
REPORT = Path("adapt", "report.html")
EXAMINEES: tuple[Examinee, ...] = ("source", "adapted")
_MOST_HARM = 0.1
"""Nats on short inputs. A model that loses more is no better, whatever it gains."""


class Adaptation:
    """The folder that `adapt` has written, and what its test on real inputs has shown."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.report = folder / REPORT
        self.record = load_record(AdaptationRecord, read_versioned(folder / RECORD), folder / RECORD)

    def __repr__(self) -> str:
        return f"{self.verdict}\nModel: {self.folder}"

    def scores(self, model: Examinee, length: int) -> list[ContextScore]:
        return [each for each in self.record.progress.scores if (each.model, each.length) == (model, length)]

    def found(self, model: Examinee, length: int) -> list[float]:
        return [score for each in self.scores(model, length) for score in each.found]

    def recall(self, model: Examinee, length: int) -> Interval | None:
        found = self.found(model, length)
        return share_interval(round(sum(found)), len(found), "wilson") if found else None

    def loss_change(self, model: Examinee, length: int) -> Interval:
        """The loss above the source's on short inputs, paired by the contexts that both lengths have."""
        pairs = zip(self.scores(model, length), self.scores("source", self.record.short), strict=False)
        changes = [after.loss - before.loss for after, before in pairs]
        return mean_interval(changes) if all(map(math.isfinite, changes)) else Interval(math.inf, math.inf, math.inf)

    @property
    def rows(self) -> list[dict[str, Any]]:
        """A dict for each `model`, `length` and `metric`, with its `value`, and its interval from `low` to `high`."""
        rows = []
        for length in (self.record.short, self.record.length):
            for model in EXAMINEES:
                metrics = {"loss_change": self.loss_change(model, length), "recall": self.recall(model, length)}
                for metric, found in metrics.items():
                    if found is not None:
                        rows.append({"model": model, "length": length, "metric": metric, **found._asdict()})
        return rows

    @property
    def _short_recall(self) -> float:
        """The source's."""
        return fmean(self.found("source", self.record.short) or [0])

    @property
    def _recalls_more(self) -> bool:
        length = self.record.length
        pairs = zip(self.found("adapted", length), self.found("source", length), strict=True)
        gains = [new - old for new, old in pairs]
        return bool(gains) and bounded_difference(gains).low > 0

    @property
    def _goes_by_recall(self) -> bool:
        """If the source fails on short inputs too, recall counts only where it has clearly risen, to a useful level."""
        if self._short_recall >= LEAST_SHORT_SCORE:
            return True
        return self._recalls_more and fmean(self.found("adapted", self.record.length)) >= LEAST_SHORT_SCORE

    @property
    def shortfall(self) -> str | None:
        """Why the adapted model is no better than its source, or None if it is better."""
        length = self.record.length
        harm = self.loss_change("adapted", self.record.short).value
        if not harm <= _MOST_HARM:
            return f"its loss on short inputs has risen by {harm:.2f} nats"
        before, after = (self.loss_change(model, length).value for model in EXAMINEES)
        if math.isinf(after):
            return f"its loss at {length:,} tokens is not finite"
        if not self._goes_by_recall:
            return None if after < before - WORTH_EXTENDING else f"its loss at {length:,} tokens is not clearly lower"
        if not after <= before + WORTH_EXTENDING:
            return f"its loss at {length:,} tokens is {after - before:.2f} nats higher"
        return None if self._recalls_more else f"it does not recall clearly more at {length:,} tokens"

    @property
    def better(self) -> bool:
        return self.shortfall is None

    @property
    def verdict(self) -> str:
        length = self.record.length
        if not self.better:
            return f"The adapted model is no better than its source: {self.shortfall}."
        harm = self.loss_change("adapted", self.record.short).value
        cost = f"Its loss at {self.record.short:,} tokens has changed by {harm:+.3f} nats."
        if not self._goes_by_recall:
            before, after = (self.loss_change(model, length).value for model in EXAMINEES)
            return (
                f"At {length:,} tokens the adapted model's loss is {after:+.2f} nats from the source's on short "
                f"inputs, against {before:+.2f} for the source. {cost} Recall tells nothing, since the source fails "
                "on short inputs too."
            )
        before, after = (fmean(self.found(model, length)) for model in EXAMINEES)
        text = f"At {length:,} tokens the adapted model recalls {after:.0%}, against {before:.0%} for its source."
        if after < KEPT * self._short_recall - 1e-9:
            text += f" That is well under the source's {self._short_recall:.0%} on short inputs; try more --steps."
        return f"{text} {cost}"
