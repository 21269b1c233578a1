"""Where runs are carried out: in worker processes on this machine, under torchrun, or in Slurm's jobs."""

from lengthgen.errors import InputError
from lengthgen.launch.launcher import Launcher
from lengthgen.launch.slurm.config import SlurmConfig
from lengthgen.launch.slurm.queue import forget_job, in_use, status_of

__all__ = ["choose_launcher", "forget_job", "in_use", "status_of"]


def choose_launcher(
    cluster: SlurmConfig, *, jobs: int | None, device: str, slurm: bool, wait: bool, torchrun: bool = False
) -> Launcher:
    """Pick the way to launch that the arguments ask for. `torchrun` says that this process is one of its ranks."""
    # These import torch, which `lengthgen status` does without.
    from lengthgen.launch.local import LocalLauncher
    from lengthgen.launch.slurm.launcher import SlurmLauncher
    from lengthgen.launch.torchrun import TorchrunLauncher

    if not slurm:
        return TorchrunLauncher(device) if torchrun else LocalLauncher(device, jobs)
    if jobs is not None or device != "auto":
        raise InputError("with --slurm, set slurm.at_once and slurm.gpus in place of --jobs and --device")
    return SlurmLauncher(cluster, wait)
