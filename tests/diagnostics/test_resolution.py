"""Attention statistics, on cases with known answers."""

import math

import numpy as np
import pytest
import torch

import lengthgen as lg
from lengthgen.checks.contract import CHECKED_PATTERNS, SMALL, WHOLE
from lengthgen.diagnostics.resolution import AttentionStatistics, resolution
from tests.support import formulas
from tests.support.attention import attend_with


def test_known_resolutions():
    assert resolution(np.zeros(50)) == pytest.approx(1 / 50**2)
    assert resolution(np.log([4, 2, 1])) == pytest.approx(11 / 49)
    assert resolution(-np.arange(200) / 2) == pytest.approx(0.0963680, abs=1e-7)
    assert resolution(np.array([0, 0, np.nan])) == pytest.approx(1 / 4)


@pytest.mark.parametrize("skip_first", [False, True])
@pytest.mark.parametrize("tiling", [WHOLE, SMALL], ids=["whole", "small"])
@pytest.mark.parametrize("rule", ["causal", "window", "blockwise", "id-window"])
def test_tiled_statistics_equal_dense_ones(rule, tiling, skip_first):
    n = 21
    q, k, v = torch.randn(3, 1, 2, n, 4)
    statistics, encoding = (
        AttentionStatistics(n, skip_first, keep_map=True),
        lg.encoding("alibi", heads=2, head_dim=4, equal=1),
    )
    attend_with(q, k, v, encoding, lg.pattern(CHECKED_PATTERNS[rule]), tiling=tiling, observer=statistics)
    seen = formulas.mask(CHECKED_PATTERNS[rule], torch.arange(n))
    scores = q[0] @ k[0].mT / 2 - (torch.arange(n)[:, None] - torch.arange(n)) / 2
    weights = scores.masked_fill(~seen, -math.inf).softmax(-1)
    seen[:, 0] &= not skip_first
    means = [scores.masked_fill(~seen, math.nan).diagonal(-t, 1, 2).nanmean(-1) for t in range(n)]
    np.testing.assert_allclose(statistics.mean_scores(), torch.stack(means, 1), atol=1e-5)
    np.testing.assert_allclose(statistics.mean_entropy(), -weights.xlogy(weights).sum(-1), atol=1e-5)
    np.testing.assert_allclose(statistics.weights(), weights, atol=1e-6)
