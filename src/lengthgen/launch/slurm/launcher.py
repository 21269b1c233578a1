"""Sends a study's runs to Slurm as job arrays. Each stack is one array index, so no lock is relied on."""

import io
import os
import secrets
import shutil
import subprocess
import time
from contextlib import redirect_stderr
from pathlib import Path

from lengthgen.devices import CLUSTER, Hardware
from lengthgen.errors import InputError, require_extra
from lengthgen.launch.launcher import Launcher, Outcomes, Stack, StudyListener, Work
from lengthgen.launch.slurm import queue
from lengthgen.launch.slurm.config import SlurmConfig
from lengthgen.launch.slurm.job import SlurmJob
from lengthgen.store.files import digest, write_json
from lengthgen.store.folders import StudyFolder
from lengthgen.store.run_records import RunStatus

_ARRAY_SIZE = 1000
"""The most jobs in one array. Slurm's default MaxArraySize is 1001."""
_MOST_WARNING_SECONDS = 120
_LOOK_SECONDS = 1
"""Between looks at the runs' folders. Slurm itself is asked far less often."""


class SlurmLauncher(Launcher):
    """Sends each run that is not in the queue yet. With `wait`, it then follows the jobs."""

    lock_seconds = 120  # the last job of a stage and a waiting command both go on to the next stage

    def __init__(self, config: SlurmConfig, wait: bool) -> None:
        require_extra("submitit", "slurm", "--slurm")
        if not shutil.which("sbatch"):
            raise InputError("--slurm needs Slurm's sbatch, which is not on this machine's PATH")
        self.config = config
        self.wait = wait
        self.hardware = Hardware(CLUSTER, config.cpus, config.processes)

    def check(self, folder: StudyFolder) -> None:
        if "%" in str(folder.path.resolve()):
            raise InputError(f"Slurm reads % in a path as a pattern. Choose another --out than {folder.path}.")
        if queue.fresh_listing(folder).jobs is None:
            raise InputError("Slurm does not answer: `squeue` fails")

    def launch(self, work: Work, listener: StudyListener) -> Outcomes:
        folder = work.folder
        free = [[request for request in stack if not queue.in_use(folder.run(request.run))] for stack in work.stacks]
        stacks = [stack for stack in free if stack]
        sequel = queue.jobs_folder(folder) / f"command-{digest(work.sequel)}.json"
        write_json(sequel, work.sequel)
        starts = range(0, len(stacks), _ARRAY_SIZE)
        arrays = [self._submit(stacks[start : start + _ARRAY_SIZE], folder, sequel) for start in starts]
        sent = sum(map(len, stacks))
        lines = []
        if sent:
            lines.append(
                f"Sent {sent} {'run' if sent == 1 else 'runs'} to Slurm. To cancel: scancel {' '.join(arrays)}"
            )
        if sent < len(work.requests):
            lines.append(f"Already in the queue: {len(work.requests) - sent}")
        listener.submitted("\n".join(lines), folder.home)
        return {request.run: RunStatus("queued") for request in work.requests}

    def follow(self, work: Work, outcomes: Outcomes, listener: StudyListener) -> Outcomes:
        if not self.wait:
            return outcomes
        listener.begin(work.stacks, len(work.stacks))
        ended: Outcomes = {}
        while len(ended) < len(outcomes):
            time.sleep(_LOOK_SECONDS)
            for name in [name for name in outcomes if name not in ended]:
                run = work.folder.run(name)
                is_released = queue.is_released(run)  # first, so that the status below is the run's last
                status = queue.status_of(run)
                if is_released:
                    ended[name] = status
                    listener.finish(name, status)
                elif status.state != "queued":
                    listener.update(name, status)
        return ended

    def _submit(self, stacks: list[Stack], folder: StudyFolder, sequel: Path) -> str:
        """Submit one job array, write each run's ticket, and return the array's ID."""
        import submitit

        config = self.config
        flags = config.flags()
        name = str(flags.setdefault("job_name", f"lengthgen-{secrets.token_hex(4)}"))
        warning_seconds = min(_MOST_WARNING_SECONDS, config.time * 60 // 4)
        # srun inherits neither its cores, in Slurm 22.05 to 23.11, nor the environment if a site sets --export.
        cores = [f"--cpus-per-task={flags['cpus_per_task']}"] if "cpus_per_task" in flags else []
        executor = submitit.SlurmExecutor(queue.jobs_folder(folder), max_num_timeout=config.requeues)
        executor.update_parameters(
            array_parallelism=config.at_once,
            setup=config.setup,
            signal_delay_s=warning_seconds,
            stderr_to_stdout=True,
            srun_args=[*cores, "--export=ALL"],
            additional_parameters=flags,
        )
        tasks = [SlurmJob(folder.path.resolve(), stack, config.gpus > 0, warning_seconds, sequel) for stack in stacks]
        site = config.site_variables(os.environ)
        try:
            # Inside an allocation, its variables would leak into the new jobs.
            with redirect_stderr(io.StringIO()), submitit.helpers.clean_env():
                os.environ.update(site)
                jobs = executor.submit_array(tasks)
        except (submitit.core.utils.FailedJobError, subprocess.SubprocessError) as error:
            raise InputError(f"Slurm refused the job: {' '.join(str(error).split())}", "slurm") from None
        for stack, job in zip(stacks, jobs, strict=True):
            for request in stack:
                queue.write_ticket(folder.run(request.run), job.job_id, name)
        queue.share_listing(folder)
        return jobs[0].job_id.partition("_")[0]
