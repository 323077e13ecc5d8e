"""Refuses a second coordinator on a scheduler file. `epochs.py` has the last word.

A lock settles a race between two that start together. Shared file systems may have no locks, or
only ones local to a host, so the ports named in the file are tried as well.
"""

from __future__ import annotations

import contextlib
import fcntl
import logging
import os
from collections.abc import Iterator
from pathlib import Path

from elastic_mpi.errors import ElasticMPIError
from elastic_mpi.transport.scheduler_file import NotReady, probe_port, read_contact, unwritable

logger = logging.getLogger(__name__)

_ADVICE = "Add --no-scheduler or --standby to join it, or give this pool another --scheduler-file."


def refuse_if_live(path: Path) -> None:
    """Raise if the file names a running scheduler. A suspended one counts: it may come back."""
    try:
        contact = read_contact(path)
    except NotReady:
        return
    if probe_port(contact.address) is not None:
        return
    if contact.control is None:
        raise ElasticMPIError(
            f"{path} belongs to a Dask scheduler that is still listening at {contact.address}. "
            "Stop it, or give this pool another --scheduler-file."
        )
    # Any program may since have taken a well-known scheduler port, but hardly both ports.
    if probe_port(contact.control) is None:
        raise ElasticMPIError(
            f"A pool is already running on {path}: its coordinator is process {contact.pid} on "
            f"{contact.host}. {_ADVICE}"
        )


def already_taken(path: Path) -> ElasticMPIError:
    return ElasticMPIError(
        f"Another coordinator is already running or starting on {path}. {_ADVICE}"
    )


@contextlib.contextmanager
def hold_lock(path: Path, *, by_force: bool = False) -> Iterator[None]:
    """Keep others from starting on `path` until the block, or the process, ends.

    A standby takes the lock `by_force`, from a coordinator that may be frozen.
    """
    lock = Path(f"{os.path.realpath(path)}.lock")
    try:
        if by_force:
            lock.unlink(missing_ok=True)
        descriptor = _take(lock)
    except BlockingIOError:
        refuse_if_live(path)  # This names the holder, if that has already written the file.
        raise already_taken(path) from None
    except OSError as error:
        raise unwritable(path, error) from None
    try:
        if not by_force:
            refuse_if_live(path)
        yield
    finally:
        try:
            if _is_at(descriptor, lock):
                lock.unlink(missing_ok=True)
        except OSError as error:  # Closing it releases the lock all the same.
            logger.debug("Leaving %s behind: %s", lock, error)
        os.close(descriptor)


def _take(lock: Path) -> int:
    while True:
        descriptor = os.open(lock, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            os.close(descriptor)
            raise
        except OSError as error:
            logger.debug("Going on without a lock on %s: %s", lock, error)
            return descriptor
        if _is_at(descriptor, lock):
            return descriptor
        os.close(descriptor)  # Its last holder removed it between our open and our lock.


def _is_at(descriptor: int, path: Path) -> bool:
    try:
        return os.path.samestat(os.fstat(descriptor), path.stat())
    except OSError:
        return False
