"""How numbers are written."""

import pytest

from lengthgen.report.kit import tables


@pytest.mark.parametrize(("value", "text"), [(0.9999, "99.9%"), (1, "100.0%"), (None, "–")])
def test_a_near_miss_is_not_rounded_to_perfect(value, text):
    assert tables.number(value, bounded=True) == text
