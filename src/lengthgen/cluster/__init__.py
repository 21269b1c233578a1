"""Keeps the module path that jobs in Slurm's queue may hold. The code itself is in `lengthgen.execution`."""
