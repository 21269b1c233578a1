"""Worker processes."""

import subprocess
import sys

import lengthgen as lg
from tests.support.commands import write_study
from tests.support.studies import ADDITION


def test_the_same_study_gives_the_same_results_with_any_jobs(finished, tmp_path, real_workers):
    lg.run(finished[0] / "study.toml", out=tmp_path, jobs=2, device="cpu")
    for file in ("results.csv", "runs/rope-seed1/weights.safetensors"):
        assert (tmp_path / file).read_bytes() == (finished[0] / "out" / file).read_bytes()


def test_run_needs_no_main_guard(tmp_path):
    write_study(tmp_path, ADDITION)
    (tmp_path / "script.py").write_text(
        'import lengthgen as lg\nprint("once")\n'
        'print(lg.run("study.toml", ["seeds=1"], out="out", methods=["rope"]).failures)'
    )
    done = subprocess.run([sys.executable, "script.py"], cwd=tmp_path, capture_output=True, text=True, check=True)
    assert done.stdout == "once\n{}\n"
