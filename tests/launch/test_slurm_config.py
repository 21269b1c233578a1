"""The `[slurm]` section."""

import pytest

import lengthgen as lg
from lengthgen.launch.slurm.config import SlurmConfig


@pytest.mark.parametrize(
    ("written", "minutes"),
    [
        (90, 90),
        ("90", 90),
        ("12h", 720),
        ("2 d", 2880),
        ("5:30", 6),
        ("12:00:00", 720),
        ("1-12", 2160),
        ("1-0:1:1", 1442),
    ],
)
def test_slurm_times(written, minutes):
    assert SlurmConfig.read({"time": written}).time == minutes


@pytest.mark.parametrize("table", [{"time": "soon"}, {"partition": "a\n#SBATCH --uid=0"}, {"options": {"a b": 1}}])
def test_bad_slurm_settings(table):
    with pytest.raises(lg.InputError):
        SlurmConfig.read(table)
