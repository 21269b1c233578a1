"""Carries out runs on this machine, in one worker process for each core or GPU."""

import signal
import subprocess
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from queue import Empty, SimpleQueue
from threading import Event, Thread

from lengthgen.devices import Hardware, count_cores, find_devices
from lengthgen.errors import InputError
from lengthgen.launch.launcher import Launcher, Outcomes, Stack, StudyListener, Work
from lengthgen.launch.worker import GRACE_SECONDS, STOP_SIGNALS, WORKER_ENVIRONMENT
from lengthgen.processes import Child, Message
from lengthgen.store.folders import StudyFolder
from lengthgen.store.run_records import RunStatus

_MOST_JOBS = 1024
_POLL_SECONDS = 0.5
_Replies = SimpleQueue[tuple["_Worker", Message | None]]
"""Each reply with its worker. None says that the worker's process has ended."""


class LocalLauncher(Launcher):
    """Carries out `jobs` stacks at a time, and returns when all have ended."""

    def __init__(self, device: str, jobs: int | None) -> None:
        self.devices = find_devices(device)
        self.hardware = Hardware(self.devices[0])
        if jobs is not None and not 1 <= jobs <= _MOST_JOBS:
            raise InputError(f"jobs must be from 1 to {_MOST_JOBS:,}, not {jobs}")
        self.jobs = jobs

    def launch(self, work: Work, listener: StudyListener) -> Outcomes:
        devices = [self.devices[worker % len(self.devices)] for worker in range(self._workers(work))]
        return run_in_workers(work, devices, listener)

    def stacks_at_once(self, work: Work) -> int:
        """How many stacks go at full speed together, however many are started."""
        return min(self._workers(work), self._capacity(threads=1))

    def _workers(self, work: Work) -> int:
        return self.jobs or self._capacity(work.threads)

    def _capacity(self, threads: int) -> int:
        return max(count_cores() // threads, 1) if self.devices == ["cpu"] else len(self.devices)


def run_in_workers(
    work: Work, devices: Sequence[str], listener: StudyListener, stop: Event | None = None, together: bool = False
) -> Outcomes:
    """Carry out the runs, and return how each ended. A run that fails or dies does not stop the others.

    Args:
        devices: The device of each worker.
        stop: When it is set, the workers save and end.
        together: Each worker joins the distributed group that its environment names.
    """
    listener.begin(work.stacks, len(devices))
    pool = _Pool(work, listener, together)
    try:
        for device in devices:
            pool.start_worker(device)
        while pool.busy():
            if stop is not None and stop.is_set():
                for worker in pool.workers:
                    worker.process.terminate()
            pool.attend()
    finally:
        pool.stop()
    return pool.outcomes


class _Worker(Child):
    """A process that runs launch/worker.py on one device."""

    def __init__(self, device: str, replies: _Replies) -> None:
        super().__init__("lengthgen.launch.worker", WORKER_ENVIRONMENT)
        self.device = device
        self.runs: list[str] = []
        """The runs that it is working on."""
        Thread(target=self._relay, args=(replies,), daemon=True).start()

    def _relay(self, replies: _Replies) -> None:
        for reply in self.replies():
            replies.put((self, reply))
        replies.put((self, None))

    def assign(self, stack: Stack, folder: StudyFolder, together: bool) -> None:
        self.runs = [request.run for request in stack]
        runs = {str(folder.run(request.run).path.resolve()): request.methods for request in stack}
        self.send({"runs": runs, "device": self.device, "together": together})

    def record_death(self, name: str, folder: StudyFolder) -> RunStatus:
        """Record what the death of this process means for one of its runs."""
        code = self.process.wait()
        run = folder.run(name)
        status = run.stored_status()
        if len(self.runs) > 1 and status.ended:  # it was done before the rest of its stack
            return status
        if -code in STOP_SIGNALS:  # it was told to stop before it could listen
            status = replace(status, state="stopped", detail="")
        else:
            status = replace(status, state="failed", detail=self._cause_of_death(code))
        with suppress(OSError):
            run.write_status(status)
        return status

    def _cause_of_death(self, code: int) -> str:
        if code >= 0:
            folder = "the run's folder" if len(self.runs) == 1 else f"the folder of {self.runs[0]}"
            return f"its process exited with code {code}; see output.log in {folder}"
        if -code == signal.SIGKILL:
            return "its process was killed by SIGKILL, perhaps for lack of memory"
        return f"its process was killed by {signal.Signals(-code).name}"


class _Pool:
    """Hands stacks to workers as they become free, and collects the outcomes."""

    def __init__(self, work: Work, listener: StudyListener, together: bool) -> None:
        self.folder = work.folder
        self.listener = listener
        self.together = together
        self.waiting = deque(work.stacks)
        self.workers: list[_Worker] = []
        self.replies: _Replies = SimpleQueue()
        self.outcomes: Outcomes = {}

    def start_worker(self, device: str) -> None:
        if self.waiting:
            self.workers.append(_Worker(device, self.replies))
            self.workers[-1].assign(self.waiting.popleft(), self.folder, self.together)

    def busy(self) -> list[str]:
        return [name for worker in self.workers for name in worker.runs]

    def attend(self) -> None:
        """Deal with the next reply. If none comes soon, show the progress that the runs have written."""
        try:
            worker, reply = self.replies.get(timeout=_POLL_SECONDS)
        except Empty:
            for name in self.busy():
                self.listener.update(name, self.folder.run(name).stored_status())
            return
        if not worker.runs:  # it has been dismissed
            return
        if reply is None:
            self._finish(worker, [worker.record_death(name, self.folder) for name in worker.runs], is_alive=False)
        elif "notice" in reply:
            self.listener.notice(reply["notice"])
        else:
            self._finish(worker, [RunStatus(**status) for status in reply["statuses"]], is_alive=True)

    def _finish(self, worker: _Worker, statuses: list[RunStatus], is_alive: bool) -> None:
        for name, status in zip(worker.runs, statuses, strict=True):
            self.outcomes[name] = status
            self.listener.finish(name, status)
        # After a failure, a process may be in no state to go on.
        is_sound = is_alive and all(status.state in ("done", "diverged") for status in statuses)
        if self.waiting and is_sound:
            worker.assign(self.waiting.popleft(), self.folder, self.together)
        else:
            worker.runs = []
            worker.close()
            self.start_worker(worker.device)

    def stop(self) -> None:
        """End the workers, after giving them time to save. A second Ctrl-C ends them at once."""
        try:
            for worker in self.workers:
                worker.close()
            for worker in self.workers:
                with suppress(subprocess.TimeoutExpired):
                    worker.process.wait(GRACE_SECONDS + 1)
        finally:
            for worker in self.workers:
                worker.kill()
