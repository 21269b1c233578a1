"""A verdict on binned pairs names the longest pair that was scored, and not the end of its bin."""

import numpy as np
import pytest

from lengthgen.evaluation import EvalConfig, evaluator_for
from lengthgen.report import score_tables
from lengthgen.tasks import Size
from tests.support.predictors import RightOn
from tests.support.results import made_up_method
from tests.support.tasks import make_task


@pytest.mark.parametrize(("length_field", "longest"), [(None, 31), ("n", 33)])
def test_the_generalizable_length_is_that_of_the_longest_pair(length_field, longest, tmp_path):
    rng = np.random.default_rng(0)
    words = ["".join(rng.choice(list("abc"), length)) for length in (7, 11, 31) for _ in range(150)]
    (tmp_path / "a.csv").write_text("\n".join(["prompt,answer,n", *(f"{word},a,{len(word) + 2}" for word in words)]))
    task = make_task("pairs", path="a.csv", train_length=10, bin_width=10, length_field=length_field)
    task.prepare(tmp_path, tmp_path / "cache")
    method = made_up_method([(1, 1, 1)])
    method.runs[0].scores.cells[40, None] = evaluator_for(task)(task, EvalConfig()).score(RightOn(1), Size(40))
    assert method.generalizable_length == longest
    assert f"1 of 1 (0.21–1.00) to {longest}" in score_tables.verdicts([method]).rows[0]
