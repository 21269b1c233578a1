"""Where runs run: in local worker processes, in Slurm jobs, or under torchrun."""
