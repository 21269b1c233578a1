"""Sending to Slurm, without a cluster. tests/cluster has a real one."""

from tests.support.commands import command


def test_slurm_is_explained_where_there_is_none(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    code, _, err = command("run", "certified-copy", "--slurm", "--out", tmp_path / "out")
    assert (code, "sbatch" in err, (tmp_path / "out").exists()) == (2, True, False)
