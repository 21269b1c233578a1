"""Shows how far a study's runs have come."""

import shlex
import time
from pathlib import Path
from statistics import fmean

from rich.progress import TaskID

from lengthgen.launch.launcher import Stack, StudyListener
from lengthgen.report.kit.progress import LINE_SECONDS, ProgressBars
from lengthgen.report.kit.tables import duration
from lengthgen.store.run_records import RunStatus


def describe(status: RunStatus, steps: int) -> str:
    """Say where a run stands."""
    if status.state != "training":
        return f"{status.state}: {status.detail}" if status.detail else status.state
    text = f"step {status.step:,} of {steps:,}"
    return text if status.loss is None else f"{text}, loss {status.loss:.3g}"


class StudyProgress(ProgressBars, StudyListener):
    """Shows a study's progress, with an estimate of the time left."""

    def __init__(self) -> None:
        super().__init__()
        self._repaired = False

    def repaired(self, text: str) -> None:
        self._repaired = True
        self.notice(text)

    def submitted(self, text: str, folder: Path) -> None:
        print(f"{text}\nTo follow: lengthgen status {shlex.quote(str(folder))}", flush=True)

    def begin(self, stacks: list[Stack], at_once: int) -> None:
        self._steps = {request.run: request.steps for stack in stacks for request in stack}
        self._stack_sizes = {request.run: len(stack) for stack in stacks for request in stack}
        self._slots = sum(map(len, stacks[:at_once]))
        self._rows: dict[str, TaskID] = {}
        self._latest: dict[str, RunStatus] = {}
        self._begun: dict[str, tuple[float, float]] = {}
        """When each run was first seen, and how long it had trained by then."""
        self._overheads: dict[str, float] = {}
        """The seconds that each finished run spent outside training, mostly on scoring."""
        for row in self._bars.task_ids:  # tuning trials may have come before
            self._bars.remove_task(row)
        if not stacks:
            self._print("no run has to be trained again" if self._repaired else "every run is complete")
            return
        runs = "1 run" if len(self._steps) == 1 else f"{len(self._steps)} runs"
        self._print(f"{runs} to do, {self._slots} at a time")
        self._total = self._bars.add_task("all runs", total=sum(self._steps.values()), note="")
        self._draw()

    def update(self, run: str, status: RunStatus) -> None:
        self._latest[run] = status
        self._begun.setdefault(run, (time.monotonic(), self._stack_seconds(run, status)))
        if run not in self._rows:
            self._rows[run] = self._bars.add_task(run, total=self._steps[run], note="")
        self._bars.update(self._rows[run], completed=status.step, note=describe(status, self._steps[run]))
        self._bars.update(self._total, completed=sum(seen.step for seen in self._latest.values()), note=self._outlook())
        self._draw()
        if not self._live and time.monotonic() - self._last_line > LINE_SECONDS:
            self._print_line(f"{run}: {describe(status, self._steps[run])}")

    def finish(self, run: str, status: RunStatus) -> None:
        self._latest[run] = status
        trained = self._stack_seconds(run, status)
        started, trained_before = self._begun.get(run, (time.monotonic(), trained))
        self._overheads[run] = max(time.monotonic() - started - (trained - trained_before), 0)
        if run in self._rows:
            self._bars.remove_task(self._rows.pop(run))
        self._print_line(f"{run}: {describe(status, self._steps[run])}")

    def _stack_seconds(self, run: str, status: RunStatus) -> float:
        """The time for which the run's whole stack has trained."""
        return status.seconds * self._stack_sizes[run]

    def _print_line(self, text: str) -> None:
        self._last_line = time.monotonic()
        self._print(f"{text} [{self._outlook()}]")

    def _outlook(self) -> str:
        """Say how many runs have finished and, once some step has been timed, how long the others will take."""
        text = f"{len(self._overheads)} of {len(self._steps)} runs"
        paces = {run: self._stack_seconds(run, seen) / seen.step for run, seen in self._latest.items() if seen.step}
        unfinished = [run for run in self._steps if run not in self._overheads]
        if not paces or not unfinished:
            return text
        usual_pace = fmean(paces.values())
        overhead = fmean(self._overheads.values() or [0])
        times = []
        for run in unfinished:
            steps_left = self._steps[run] - self._latest.get(run, RunStatus()).step
            times.append(steps_left * paces.get(run, usual_pace) + overhead)
        # The slots share the work, but no run is split between slots.
        return f"{text}, about {duration(max(sum(times) / self._slots, max(times)))} left"
