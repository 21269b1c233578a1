"""What a study hands to a launcher, the interface of every launcher, and how a caller follows the runs."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lengthgen.launch.slurm.queue import refuse_if_queued
from lengthgen.store.folders import StudyFolder
from lengthgen.store.run_records import RunStatus

if TYPE_CHECKING:
    from lengthgen.devices import Hardware

Outcomes = dict[str, RunStatus]
"""The status of each run that a launcher was given, by the run's name."""


@dataclass
class RunRequest:
    """Asks for one run to be trained, and measured under each of these methods. Its folder has all else."""

    run: str
    methods: list[str]
    steps: int


Stack = list[RunRequest]
"""Runs that one process trains as one model. Most stacks have one run."""


@dataclass
class Work:
    """The runs of one stage of a study."""

    folder: StudyFolder
    stacks: list[Stack]
    threads: int = 1
    """The most CPU threads that a run uses."""
    sequel: dict[str, Any] = field(default_factory=dict)
    """The command that goes on with the study after this stage, as `lengthgen.study.resume` reads it."""

    @property
    def requests(self) -> list[RunRequest]:
        return [request for stack in self.stacks for request in stack]


class StudyListener:
    """Receives a study's progress. This base class ignores all of it."""

    def notice(self, text: str) -> None:
        """Receive something that the user should know, such as a warning."""

    def repaired(self, text: str) -> None:
        """Learn of a damaged file in the study's folder, and of what was done about it."""
        self.notice(text)

    def submitted(self, text: str, folder: Path) -> None:
        """Learn what was sent to a queue, and the folder in which to follow it."""

    def begin(self, stacks: list[Stack], at_once: int) -> None:
        """Learn the runs to do, and how many stacks go at once. There are none if the whole study is complete."""

    def update(self, run: str, status: RunStatus) -> None:
        """Learn how far a run has come. Its seconds are its share of its stack's."""

    def finish(self, run: str, status: RunStatus) -> None:
        """Learn how a run has ended."""


class Launcher:
    """Carries out runs somewhere. For each stage, a study calls `check`, then `launch`, and then `follow`."""

    hardware: "Hardware"
    """What each run will be given. The plan is made for it."""
    lock_seconds = 0.5
    """How long to wait for another command to leave the study's folder."""

    def check(self, folder: StudyFolder) -> None:
        """Refuse a folder that this launcher cannot work in, before the plan is written to it."""
        refuse_if_queued(folder)

    def launch(self, work: Work, listener: StudyListener) -> Outcomes:
        """Carry out the runs while the folder is locked, or hand them to a scheduler and call them "queued".

        In a queue, the last run to end must start `work.sequel`.
        """
        raise NotImplementedError

    def follow(self, work: Work, outcomes: Outcomes, listener: StudyListener) -> Outcomes:
        """Wait for the runs that `launch` left queued, if the user asked for that. The folder is no longer locked."""
        return outcomes

    def close(self) -> None:
        """Learn that nothing more will be launched."""
