"""Sends a study's runs to Slurm as job arrays. Each run belongs to one array index, so no lock is relied on."""

import contextlib
import io
import os
import secrets
import shutil
import subprocess
import time
from dataclasses import asdict
from typing import Any

from lengthgen.devices import CLUSTER, Hardware
from lengthgen.errors import InputError, require_extra
from lengthgen.execution.launcher import Launcher, Outcomes
from lengthgen.execution.listener import StudyListener
from lengthgen.execution.slurm_task import SlurmTask
from lengthgen.runs.request import RunRequest
from lengthgen.store import queue
from lengthgen.store.folders import StudyFolder
from lengthgen.store.run_records import RunStatus
from lengthgen.study.plan import StudyPlan
from lengthgen.study.slurm_config import SlurmConfig

_ARRAY_SIZE = 1000
"""The most runs in one array. Slurm's default MaxArraySize is 1001."""
_MOST_WARNING_SECONDS = 120
_POLL_SECONDS = 2


class SlurmLauncher(Launcher):
    """Sends each run that is neither complete nor in the queue to Slurm. With `wait`, it then follows the jobs."""

    def __init__(self, config: SlurmConfig, wait: bool) -> None:
        require_extra("submitit", "slurm", "--slurm")
        if not shutil.which("sbatch"):
            raise InputError("--slurm needs Slurm's sbatch, which is not on this machine's PATH")
        if queue.live_jobs() is None:
            raise InputError("Slurm does not answer: `squeue` fails")
        self.config, self.wait = config, wait
        self.hardware = Hardware(CLUSTER, config.cpus, config.processes)

    def check(self, folder: StudyFolder) -> None:
        if "%" in str(folder.path.resolve()):
            raise InputError(f"Slurm reads % in a path as a pattern. Choose another --out than {folder.path}.")

    def launch(self, plan: StudyPlan, listener: StudyListener) -> Outcomes:
        self._requests, folder, jobs = plan.requests(), plan.folder, []
        idle = [request for request in self._requests if not folder.run(request.run).in_use()]
        for start in range(0, len(idle), _ARRAY_SIZE):
            jobs += _submit_array(idle[start : start + _ARRAY_SIZE], folder, self.config)
        if self._requests:
            listener.submitted(len(self._requests), jobs, folder.path)
        else:
            listener.begin({}, 0)
        return {request.run: RunStatus("queued") for request in self._requests}

    def follow(self, plan: StudyPlan, outcomes: Outcomes, listener: StudyListener) -> Outcomes:
        return _wait(self._requests, plan.folder, listener) if self.wait else outcomes


def _submit_array(requests: list[RunRequest], folder: StudyFolder, config: SlurmConfig) -> list[str]:
    """Submit one job array, write each run's ticket, and return the jobs' IDs."""
    import submitit

    name, warning = f"lengthgen-{secrets.token_hex(4)}", min(_MOST_WARNING_SECONDS, config.time * 15)
    executor = submitit.SlurmExecutor(folder.path.resolve() / "slurm", max_num_timeout=config.requeues)
    parameters: dict[str, Any] = {
        "job_name": name,
        "partition": config.partition,
        "account": config.account,
        "time": config.time,
        "nodes": config.nodes,
        "ntasks_per_node": max(config.gpus, 1),
        "gpus_per_node": config.gpus or None,
        "cpus_per_task": config.cpus,
        "mem": config.memory,
        "array_parallelism": config.at_once,
        "setup": config.setup,
        "signal_delay_s": warning,
        "stderr_to_stdout": True,
        "additional_parameters": {"requeue": True} | config.options,
    }
    executor.update_parameters(**{key: value for key, value in parameters.items() if value is not None})
    tasks = [SlurmTask(str(folder.path.resolve()), asdict(request), config.gpus > 0, warning) for request in requests]
    location = {key: os.environ[key] for key in ("SLURM_CONF", "SLURM_CONF_SERVER") if key in os.environ}
    try:
        # Inside an allocation, its variables would leak into the new jobs.
        with contextlib.redirect_stderr(io.StringIO()), submitit.helpers.clean_env():
            os.environ.update(location)
            jobs = [job.job_id for job in executor.submit_array(tasks)]
    except (submitit.core.utils.FailedJobError, subprocess.SubprocessError) as error:
        raise InputError(f"Slurm refused the job: {' '.join(str(error).split())}", "slurm") from None
    for request, job in zip(requests, jobs, strict=True):
        folder.run(request.run).write_ticket(job, name)
    queue.forget()
    return jobs


def _wait(requests: list[RunRequest], folder: StudyFolder, listener: StudyListener) -> Outcomes:
    """Wait until every job has left the queue, and return how each run ended."""
    waiting, outcomes = {request.run: folder.run(request.run) for request in requests}, {}
    listener.begin({request.run: request.steps for request in requests}, len(requests))
    while waiting:
        time.sleep(_POLL_SECONDS)
        for name, run in list(waiting.items()) if queue.live_jobs() is not None else []:
            if not run.in_use():
                outcomes[name] = waiting.pop(name).status()
                listener.finish(name, outcomes[name])
            elif (status := run.status()).state != "queued":
                listener.update(name, status)
    return outcomes
