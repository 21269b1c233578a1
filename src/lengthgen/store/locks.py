"""Keeps two commands from working in one folder, also on file systems that have no locks."""

import errno
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import BaseFileLock, FileLock, SoftFileLease, Timeout

from lengthgen.errors import InputError

LEASE_SECONDS = 30.0
"""How long a lease lasts after its holder has last renewed it."""
_NO_LOCKS = {errno.ENOLCK, errno.EOPNOTSUPP, errno.ENOSYS}


@contextmanager
def locked(path: Path, wait: float) -> Iterator[None]:
    """Hold a lock file, or refuse if another command still holds it after `wait` seconds.

    Without file locks, a lease takes its place. One that a dead process left on any machine runs out, so the wait is
    then longer by `LEASE_SECONDS`.
    """
    try:
        lock = _take_lock(path, wait)
        if lock is None:
            lock = SoftFileLease(_lease_file(path), lease_duration=LEASE_SECONDS)
            lock.acquire(timeout=wait + LEASE_SECONDS + 1)
    except Timeout:
        raise InputError(f"another lengthgen command is working in {path.parent}. Let it finish first.") from None
    try:
        yield
    finally:
        lock.release()


def is_held(path: Path) -> bool:
    """Whether a command holds this lock file now."""
    try:
        lock = _take_lock(path, 0)
        if lock is None:
            return time.time() - _lease_file(path).stat().st_mtime < LEASE_SECONDS
    except Timeout:
        return True
    except OSError:  # no lease, or a read-only copy
        return False
    lock.release()
    return False


def _take_lock(path: Path, wait: float) -> BaseFileLock | None:
    """Take the system's lock on a file, or return None if its file system has no locks."""
    lock = FileLock(path, fallback_to_soft=False)  # a soft lock from another machine would never expire
    try:
        lock.acquire(timeout=wait)
    except OSError as error:
        if error.errno in _NO_LOCKS:
            return None
        raise
    return lock


def _lease_file(path: Path) -> Path:
    return path.with_suffix(".lease")
