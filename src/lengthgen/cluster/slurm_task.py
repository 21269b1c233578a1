"""Lets a job that release 0.1.0 queued find its class, which the job's pickle names by this path."""

from lengthgen.execution.slurm_task import SlurmTask

__all__ = ["SlurmTask"]
