"""How forecasts steer training."""

from types import SimpleNamespace

import pytest

from lengthgen.adaptation.outlook import TrainingOutlook
from lengthgen.store.adaptation_records import TrainingForecast


@pytest.mark.parametrize(
    ("source_recall", "step", "short_change", "loss_change", "recall", "stage"),
    [
        (0.8, 10, 0.0, 0.0, 0.94, "reaching"),
        (0.8, 74, 0.0, 0.0, 0.5, "reaching"),
        (0.8, 75, 0.0, 0.0, 0.5, "settling"),
        (0.8, 10, 0.0, 0.16, 1.0, "reaching"),
        (0.8, 10, 0.0, 0.06, 0.96, "settling"),
        (0.8, 10, 0.03, 0.0, 0.96, "settling"),
        (0.8, 10, 0.019, 0.049, 0.96, "done"),
        (0.4, 10, 0.0, 0.0, 0.0, "done"),
        (0.8, 10, 0.0, 0.0, None, "done"),
        (0.8, 49, 0.0, None, None, "reaching"),
        (0.8, 50, 0.0, None, None, "settling"),
    ],
)
def test_the_stage_is_the_one_in_the_manual(source_recall, step, short_change, loss_change, recall, stage):
    baseline = SimpleNamespace(found=[source_recall])
    outlook = SimpleNamespace(_baseline=baseline, _subject=SimpleNamespace(options=SimpleNamespace(steps=100)))
    assert TrainingOutlook.stage(outlook, TrainingForecast(step, short_change, loss_change, recall)) == stage
