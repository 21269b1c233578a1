"""Sending to Slurm, without a cluster. tests/cluster has a real one."""

import pytest

import lengthgen as lg
from tests.support.commands import command


def test_slurm_is_explained_where_there_is_none(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    code, _, err = command("run", "certified-copy", "--slurm", "--out", tmp_path / "out")
    assert (code, "sbatch" in err, (tmp_path / "out").exists()) == (2, True, False)


def test_python_is_told_the_same(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(lg.InputError, match="sbatch"):
        lg.run("certified-copy", out=tmp_path / "out", slurm=True)
    assert not (tmp_path / "out").exists()
