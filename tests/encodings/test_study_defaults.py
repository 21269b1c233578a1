"""In a study, an encoding's scales follow the training length. Outside one, they are its paper's."""

import pytest
import torch

import lengthgen as lg
from lengthgen.study.file import read_study
from tests.support.studies import plan_of

PAPERS = {
    "xpos": {"scale_base": 512},
    "t5": {"limit": 128, "gain": 1},
}


@pytest.mark.parametrize(("length", "wanted"), [(12, [6, 9]), (96, [48, 72])])
def test_scales_follow_the_training_length(tmp_path, length, wanted):
    (tmp_path / "text.txt").write_text(" ".join(map(str, range(3000))))
    task = {"kind": "text", "path": tmp_path / "text.txt", "train_length": length}
    methods = {kind: {"encoding": kind} for kind in PAPERS} | {"paper": {"encoding": {"kind": "xpos"} | PAPERS["xpos"]}}
    records = plan_of(read_study({"task": task, "methods": methods}), tmp_path / "out").records()
    xpos, t5, paper = (record.spec.encoding[0] for record in records.values())
    assert [xpos["scale_base"], t5["limit"]] == wanted
    assert (paper["scale_base"], records["paper"].stem) == (512, "paper")


@pytest.mark.parametrize("kind", PAPERS)
def test_outside_a_study_the_values_are_the_papers(kind):
    assert lg.encoding(kind, heads=2, head_dim=4).config.model_dump().items() >= PAPERS[kind].items()


@pytest.mark.parametrize("limit", [1, 5, 16, 17, 40])
def test_t5_tells_apart_the_distances_below_any_limit_and_no_others(limit):
    bias = lg.encoding("t5", heads=1, head_dim=2, limit=limit).bias(torch.arange(100))[0]
    assert len(bias[limit:].unique()) == 1
    assert len(bias[: min(limit, 16) + 1].unique()) == min(limit, 16) + 1
