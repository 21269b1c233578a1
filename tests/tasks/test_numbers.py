"""Numbers as arrays, and as people type them."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import lengthgen as lg
from lengthgen.tasks import numbers
from tests.support.tasks import make_task, spelled


@given(st.lists(st.sampled_from([0, 8, 9, 9, 9, 10, 18, 891]), min_size=1, max_size=60))
def test_carrying(columns):
    digits = numbers.propagate_carries(np.array([[*columns, 0, 0, 0]]))[0]
    assert int("".join(map(str, digits[::-1]))) == sum(total * 10**n for n, total in enumerate(columns))


@pytest.mark.parametrize(
    "typed",
    [
        "1234567+89", " 1234567 + 89 = \n", "1,234,567+89", "1 234 567 + 89", "1_234_567+0089", "1'234'567+89=",
        "12,34,567+89", "\ufeff1\u202f234\u202f567\t+\r\n89\r\n",
    ],
)  # fmt: skip
def test_numbers_as_people_type_them(typed):
    task = make_task("addition")
    assert spelled(task, task.pose(typed)) == ["$1234567+0000089=65643210$"]


@pytest.mark.parametrize(
    "typed",
    [
        "",
        "12",
        "12+",
        "+3",
        "1+2+3",
        "-1+2",
        "1.5+2",
        "1.234+2",
        "1,23+4",
        "12 34+5",
        "1,,234+1",
        "1,234 567+1",
        "2²+1",
        "1e3+1",
        "1+2=3",
    ],
)
def test_anything_else_is_refused(typed):
    with pytest.raises(lg.InputError):
        make_task("addition").pose(typed)
