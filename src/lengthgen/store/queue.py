"""Asks Slurm which jobs are alive. `squeue` needs no accounting daemon, which `sacct` does."""

import getpass
import shutil
import subprocess
import time
from functools import lru_cache

_FRESH_SECONDS = 2


def live_jobs() -> dict[str, str] | None:
    """This user's jobs, each with its state, by "ID name". None if Slurm does not answer."""
    return _ask(int(time.monotonic() / _FRESH_SECONDS)) if shutil.which("squeue") else None


def forget() -> None:
    """Make the next call ask Slurm again."""
    _ask.cache_clear()


@lru_cache(maxsize=1)
def _ask(moment: int) -> dict[str, str] | None:
    command = ["squeue", "--noheader", "--array", "--all", f"--user={getpass.getuser()}", "--format=%T %i %j"]
    try:
        lines = subprocess.run(command, capture_output=True, text=True, errors="replace", check=True, timeout=60).stdout
    except (OSError, subprocess.SubprocessError):
        return None
    return {job: state for state, _, job in (line.strip().partition(" ") for line in lines.splitlines())}
