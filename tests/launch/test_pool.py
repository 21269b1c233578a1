"""Worker processes."""

import pytest

import lengthgen as lg

pytestmark = pytest.mark.usefixtures("blank_figures")


def test_the_same_study_gives_the_same_results_with_any_jobs(finished, tmp_path, real_workers):
    lg.run(finished[0] / "study.toml", out=tmp_path, jobs=1, device="cpu")
    for file in ("results.csv", "runs/rope-seed1/weights.safetensors"):
        assert (tmp_path / file).read_bytes() == (finished[0] / "out" / file).read_bytes()
