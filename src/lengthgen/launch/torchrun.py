"""Launches a study under `torchrun -m lengthgen run`: all processes train each run together, one run after another."""

import signal
from threading import Event

from lengthgen.devices import Hardware, count_cores, without_denormals
from lengthgen.launch.launcher import Launcher, Outcomes, RunRequest, StudyListener, Work
from lengthgen.runs.training import Workplace, carry_out
from lengthgen.store.folders import StudyFolder
from lengthgen.store.run_records import RunStatus
from lengthgen.training.distributed import DistributedGroup


class TorchrunLauncher(Launcher):
    """Joins this process to torchrun's group. Rank 0 then launches the study, and every other rank calls `assist`."""

    def __init__(self, device: str) -> None:
        self.device = DistributedGroup.device(device)
        self.group = DistributedGroup.join(self.device)
        cores = max(count_cores() // DistributedGroup.local_size(), 1)
        self.hardware = Hardware(self.device, cores, self.group.world_size)
        self._has_left = False

    def launch(self, work: Work, listener: StudyListener) -> Outcomes:
        if self._has_left:
            return {request.run: RunStatus("stopped", detail="an earlier run has failed") for request in work.requests}
        listener.begin(work.stacks, 1)
        self.group.broadcast((work.folder.holds_trials, work.requests))
        return self._carry_out(work.requests, work.folder, listener)

    def assist(self, folder: StudyFolder) -> bool:
        """Help to train the runs that rank 0 names, and return whether all but the trials have finished."""
        finished = True
        while not self._has_left:
            try:
                order = self.group.broadcast()
            except RuntimeError:  # rank 0 has refused the study, and says why
                return False
            if order is None:
                self._leave()
                return finished
            are_trials, requests = order
            outcomes = self._carry_out(requests, folder.trials() if are_trials else folder, StudyListener())
            if not are_trials:
                finished &= all(status.state == "done" for status in outcomes.values())
        return False

    def close(self) -> None:
        if not self._has_left:
            self.group.broadcast(None)
            self._leave()

    def _leave(self) -> None:
        self._has_left = True
        self.group.leave()

    def _carry_out(self, requests: list[RunRequest], folder: StudyFolder, listener: StudyListener) -> Outcomes:
        """Carry out the runs in turn. A failure may leave the ranks out of step, so it ends the command."""
        workplace = Workplace(self.device, self.group, Event(), listener.notice, listener.update)
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda *_: workplace.stop.set())
        outcomes = {}
        try:
            with without_denormals():
                for request in requests:
                    (status,) = carry_out([(folder.run(request.run), request.methods)], workplace)
                    outcomes[request.run] = status
                    listener.finish(request.run, status)
                    if status.state == "stopped":
                        raise KeyboardInterrupt
                    if status.state == "failed":
                        self._leave()
                        break
        except BaseException:
            self._leave()
            raise
        return outcomes
