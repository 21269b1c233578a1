"""Looking keys up by ID."""

import torch
from hypothesis import given
from hypothesis import strategies as st

import lengthgen as lg
from lengthgen.checks.contract import SMALL
from tests.support import formulas
from tests.support.attention import attend_with


@given(
    ids=st.integers(1, 3).flatmap(
        lambda levels: st.lists(st.tuples(*[st.integers(0, 5)] * levels), min_size=2, max_size=30)
    ),
    stretch=st.sampled_from([1, 10**9]),
    behind=st.integers(0, 2),
    ahead=st.integers(0, 2),
    sinks=st.integers(0, 3),
)
def test_gathering_by_id_equals_the_dense_mask(ids, stretch, behind, ahead, sinks):
    ids = torch.tensor(ids)
    ids = ids + (ids > 2) * stretch
    rule = {"kind": "id-window", "behind": behind, "ahead": ahead, "sinks": sinks}
    q, k, v = torch.randn(3, 1, 2, len(ids), 4, generator=torch.Generator().manual_seed(0))
    wanted = torch.nn.functional.scaled_dot_product_attention(q, k, v, formulas.mask(rule, ids))

    def attend(part, cache):
        some = (x[:, :, part] for x in (q, k, v))
        return attend_with(*some, None, lg.pattern(rule), ids[None, part], cache=cache, tiling=SMALL)

    torch.testing.assert_close(attend(slice(None), None), wanted)
    cache = lg.Cache()
    torch.testing.assert_close(torch.cat([attend(slice(i, i + 1), cache) for i in range(len(ids))], 2), wanted)
