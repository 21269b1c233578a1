"""All that knows of Slurm: its section of a study, sending jobs, what runs inside a job, and asking the queue."""
