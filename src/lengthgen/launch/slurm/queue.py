"""Tells which runs Slurm has, from a ticket in each run's folder and from Slurm's queue.

`squeue` needs no accounting daemon, which `sacct` does. Its manual asks programs not to call it in loops, so each
answer is kept in the study's folder, where the study's jobs and later commands find it for `POLL_SECONDS`.
"""

import getpass
import os
import shutil
import subprocess
import time
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from lengthgen.errors import DamagedError, InputError
from lengthgen.store.files import read_json, slug, write_checked, write_json
from lengthgen.store.folders import StudyFolder
from lengthgen.store.locks import locked
from lengthgen.store.records import dump_record, load_record
from lengthgen.store.run_folder import RunFolder
from lengthgen.store.run_records import RunStatus

POLL_SECONDS = 30
_PATIENCE_SECONDS = 60
_TICKET = "slurm.json"


@dataclass
class Ticket:
    """Names the job that a run was given to."""

    job: str
    name: str
    path: str
    """The run's folder at that time. A copy of the folder has another, and so no job."""
    sent: float = 0.0
    """When the job was submitted, in seconds since 1970."""
    ended: bool = False
    """The job has said that it is done with the folder, so Slurm need not be asked."""


@dataclass
class Listing:
    """One answer of `squeue`."""

    asked: float
    """When it was asked, in seconds since 1970."""
    jobs: dict[str, str] | None
    """The state of each of this user's jobs, by "ID name". None if Slurm did not answer."""

    @property
    def is_recent(self) -> bool:
        return abs(time.time() - self.asked) < POLL_SECONDS

    def state_of(self, ticket: Ticket) -> str | None:
        """Slurm's word for the state of a job, or None if the job is gone or Slurm did not answer."""
        if self.jobs is None:
            return None
        unlisted = "PENDING" if ticket.sent > self.asked else None
        return self.jobs.get(f"{ticket.job} {ticket.name}", unlisted)


_LISTINGS: dict[Path, Listing] = {}
"""This process's last listing for each study, by its `jobs_folder`."""


def status_of(run: RunFolder) -> RunStatus:
    """A run's status as its folder shows it, unless the queue shows otherwise."""
    ticket = _ticket(run)
    if ticket is None or run.stored_status().ended:
        return run.status()
    listing = _listing_for(run)
    status = run.stored_status()  # only now, since the run may have ended while Slurm was asked
    if status.ended or listing.jobs is None:
        return run.status()
    state = listing.state_of(ticket)
    if state is None:
        detail = f"Slurm job {ticket.job} has ended; its log is in the study's slurm/"
        return replace(status, state="stopped", detail=detail)
    # The listing may be older than the job's start.
    if status.active and (state == "RUNNING" or run.status_file.stat().st_mtime > listing.asked):
        return status
    return replace(status, state="queued", detail=f"Slurm job {ticket.job}")


def in_use(run: RunFolder) -> bool:
    """Whether a process is working on a run, or a job has it."""
    return _in_queue(run) or run.is_locked()


def _in_queue(run: RunFolder) -> bool:
    ticket = _ticket(run)
    return ticket is not None and _listing_for(run).state_of(ticket) is not None


def is_released(run: RunFolder) -> bool:
    """Whether a run is known to be out of use, which it is not while Slurm does not answer for its job."""
    is_unknown = _ticket(run) is not None and _listing_for(run).jobs is None
    return not is_unknown and not in_use(run)


def refuse_if_queued(study: StudyFolder) -> None:
    """Refuse a study of which a job has a run, for a launcher that would train that run a second time."""
    runs = [*study.stored_runs().values(), *study.trials().stored_runs().values()]
    sent = [run for run in runs if _ticket(run) is not None]
    if sent:
        fresh_listing(study)
    queued = sum(map(_in_queue, sent))
    if queued:
        raise InputError(f"Slurm still has {queued} of the runs in {study.path}. Wait, or cancel them with scancel.")


def write_ticket(run: RunFolder, job: str, name: str) -> None:
    write_checked(run.path / _TICKET, dump_record(Ticket(job, name, str(run.path.resolve()), time.time())))


def end_ticket(run: RunFolder) -> None:
    """Record that the run's job is done with the folder."""
    ticket = _ticket(run)
    if ticket is not None:
        write_checked(run.path / _TICKET, dump_record(replace(ticket, ended=True)))


def forget_job(run: RunFolder) -> None:
    (run.path / _TICKET).unlink(missing_ok=True)


def _ticket(run: RunFolder) -> Ticket | None:
    """The run's ticket, unless its job is done."""
    file = run.path / _TICKET
    with suppress(FileNotFoundError, DamagedError):
        ticket = load_record(Ticket, read_json(file), file)
        if ticket.path == str(run.path.resolve()) and not ticket.ended:
            return ticket
    return None


def jobs_folder(study: StudyFolder) -> Path:
    """The folder of a study's job scripts and logs, and of Slurm's last answer. Its trials share it."""
    return study.home.resolve() / "slurm"


def fresh_listing(study: StudyFolder) -> Listing:
    """Ask Slurm now. This is for a command that is about to start runs."""
    listing = Listing(time.time(), _ask())
    _LISTINGS[jobs_folder(study)] = listing
    share_listing(study)
    return listing


def share_listing(study: StudyFolder) -> None:
    """Keep this process's last answer in the study's folder, if that has had jobs and can be written."""
    folder = jobs_folder(study)
    if folder.is_dir() and shutil.which("squeue"):
        with suppress(OSError):
            write_json(_listing_file(folder), dump_record(_LISTINGS[folder]), durable=False)


def _listing_for(run: RunFolder) -> Listing:
    """The queue as it was at most `POLL_SECONDS` ago."""
    study = StudyFolder(run.path.resolve().parents[1])
    folder = jobs_folder(study)
    listing = _recent_listing(folder)
    if listing is None and folder.is_dir():
        # Of the processes that find the answer too old at the same moment, one asks and the others read its answer.
        with suppress(InputError, OSError), locked(folder / "queue.lock", _PATIENCE_SECONDS):
            listing = _recent_listing(folder) or fresh_listing(study)
    return listing or fresh_listing(study)


def _recent_listing(folder: Path) -> Listing | None:
    listing = _LISTINGS.get(folder)
    if listing is None or not listing.is_recent:
        file = _listing_file(folder)
        with suppress(OSError, DamagedError):
            listing = load_record(Listing, read_json(file), file)
            _LISTINGS[folder] = listing
    return listing if listing is not None and listing.is_recent else None


def _listing_file(folder: Path) -> Path:
    return folder / f"queue-{slug(getpass.getuser())}.json"


def _ask() -> dict[str, str] | None:
    command = ["squeue", "--noheader", "--array", "--all", f"--user={getpass.getuser()}", "--format=%T %i %j"]
    unfiltered = {name: value for name, value in os.environ.items() if not name.startswith("SQUEUE_")}
    try:
        answer = subprocess.check_output(
            command, env=unfiltered, stderr=subprocess.DEVNULL, text=True, errors="replace", timeout=_PATIENCE_SECONDS
        )
    except (OSError, subprocess.SubprocessError):
        return None
    lines = [line.strip().partition(" ") for line in answer.splitlines()]
    return {job: state for state, _, job in lines}
