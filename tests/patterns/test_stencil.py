"""The stencil pattern, and the table of its offsets."""

import pytest
import torch
from hypothesis import assume, given
from hypothesis import strategies as st
from torch.nn.functional import scaled_dot_product_attention

import lengthgen as lg
from lengthgen.checks.contract import SMALL
from tests.support import formulas
from tests.support.attention import attend_with


@st.composite
def stencils(draw):
    levels, steps = draw(st.integers(1, 3)), st.sampled_from([-2, -1, 0, 1, "any"])
    ids = draw(st.lists(st.tuples(*[st.integers(0, 3)] * levels), min_size=2, max_size=30))
    offsets = []
    for new in draw(st.lists(st.tuples(*[steps] * levels), min_size=1, max_size=6)):
        apart = (any(a != b and "any" not in (a, b) for a, b in zip(new, old, strict=True)) for old in offsets)
        offsets += [list(new)] * (set(new) != {"any"} and all(apart))
    assume(offsets)
    return ids, {"kind": "stencil", "offsets": offsets, "sinks": draw(st.integers(1, 3))}


@given(case=stencils(), stretch=st.sampled_from([0, 10**9]), learned=st.booleans())
def test_gathering_and_decoding_equal_the_dense_definition(case, stretch, learned):
    ids, rule = case
    ids = torch.tensor(ids)
    ids = ids + (ids > 2) * stretch
    random = torch.Generator().manual_seed(0)
    q, k, v = torch.randn(3, 1, 2, len(ids), 4, generator=random)
    bias, table = torch.zeros(2, len(ids), len(ids)), None
    if learned:
        table = lg.encoding("offset-table", offsets=rule["offsets"], heads=2, head_dim=4, levels=ids.shape[1])
        table.table.data.normal_(std=0.1, generator=random)
        for column, offset in enumerate(rule["offsets"]):
            bias[:, formulas.mask(rule | {"offsets": [offset], "sinks": 0}, ids)] = 10 * table.table[:, column, None]
        bias[:, :, : rule["sinks"]] = 10 * table.table[:, -1, None, None]
    wanted = scaled_dot_product_attention(q, k, v, bias.masked_fill(~formulas.mask(rule, ids), -torch.inf))

    def attend(part, cache):
        some = (x[:, :, part] for x in (q, k, v))
        return attend_with(*some, table, lg.pattern(rule), ids[None, part], cache=cache, tiling=SMALL)

    torch.testing.assert_close(attend(slice(None), None), wanted)
    cache = lg.Cache()
    torch.testing.assert_close(torch.cat([attend(slice(i, i + 1), cache) for i in range(len(ids))], 2), wanted)


def test_a_query_gets_as_few_keys_on_a_large_grid_as_on_a_small_one(monkeypatch):
    pattern, widths = lg.pattern("stencil", offsets=[[-1, 0], [0, -1], [-1, -1]]), []
    search = pattern.candidates

    def counted(*arguments):
        widths.append((found := search(*arguments)).width)
        return found

    monkeypatch.setattr(pattern, "candidates", counted)
    for side in (10, 70):
        ids, cache = torch.cartesian_prod(torch.arange(side), torch.arange(side))[None], lg.Cache()
        x = torch.zeros(1, 1, side**2, 4)
        for part in (slice(-1), slice(-1, None)):
            attend_with(*[x[:, :, part]] * 3, None, pattern, ids[:, part], cache=cache, tiling=SMALL)
    assert widths == [4] * 4


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"offsets": 3}, "expected a list of offsets"),
        ({"offsets": []}, "offsets"),
        ({"offsets": [[0.5]]}, "whole number"),
        ({"offsets": [[10**30]]}, "whole number up to"),
        ({"offsets": [[0], [0, 1]]}, "same number of levels"),
        ({"offsets": [["any", "any"]]}, "at least one level"),
        ({"offsets": [[1, "any"], ["any", 2]]}, "could lie both"),
        ({"offsets": [[-1]], "sinks": 0}, "might see no key"),
    ],
    ids=str,
)
def test_a_wrong_stencil_is_refused(options, reason):
    with pytest.raises(lg.InputError, match=reason):
        lg.pattern("stencil", **options)


def test_offsets_must_have_the_levels_of_the_ids(tmp_path):
    pattern = {"kind": "stencil", "offsets": [[0, -1]]}
    with pytest.raises(lg.InputError, match="have 2 levels, and the IDs have 1"):
        lg.attend(*torch.zeros(3, 1, 1, 5, 4), pattern=lg.pattern(pattern))
    with pytest.raises(lg.InputError, match=r"offsets: .* have 2 levels, and the IDs have 3"):
        lg.run("certified-long-multiplication", ["methods.stencil.pattern.offsets=[[0, -1]]"], out=tmp_path)


def test_with_a_focus_each_head_starts_on_one_offset():
    offsets, values = [[-2], [-1]], torch.arange(6.0).expand(1, 3, 6)[..., None]
    table = lg.encoding("offset-table", offsets=offsets, focus=40, heads=3, head_dim=1)
    out = lg.attend(0 * values, 0 * values, values, table, lg.pattern("stencil", offsets=offsets))
    assert out[0, :, 2:, 0].round(decimals=4).tolist() == [[0, 1, 2, 3], [1, 2, 3, 4], [0, 1, 2, 3]]
    with pytest.raises(lg.InputError, match="needs a list of offsets"):
        lg.encoding("offset-table", focus=1, heads=3, head_dim=1)
