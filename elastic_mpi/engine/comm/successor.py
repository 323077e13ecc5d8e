"""Finds a successor in the scheduler file, for a client that has lost its coordinator."""

from __future__ import annotations

from concurrent.futures import Future
from pathlib import Path

from elastic_mpi.runtime.disk_threads import DiskThreads
from elastic_mpi.transport.scheduler_file import Contact, find_contact, read_stop_marker

TIMEOUT = 10.0


class PoolIsGone(Exception):
    """The client has nothing to wait for. The message says why."""


class SuccessorFinder:
    """Reads the file on a thread, so that a hanging disk does not stop a client's redialling."""

    def __init__(self, path: Path | None, campaign: str) -> None:
        self.path = path.absolute() if path else None
        self._campaign = campaign
        self._disk = DiskThreads(1)
        self._reading: Future[Contact | None] | None = None
        self._contact: Contact | None = None

    def successor_to(self, epoch: int) -> str | None:
        """Return the successor's address as of the last read, and start another read."""
        if self._reading and self._reading.done():
            self._contact = self._reading.result()
            self._reading = None
        if self.path and self._reading is None:
            self._reading = self._disk.submit(self._read, TIMEOUT)
        if self._contact is None or self._contact.epoch <= epoch:
            return None
        if self._contact.campaign != self._campaign:
            raise PoolIsGone(f"its pool has ended, and another has started on {self.path}")
        return self._contact.address

    def close(self) -> None:
        self._disk.close()

    def _read(self) -> Contact | None:
        assert self.path is not None
        if read_stop_marker(self.path):  # A coordinator removes any earlier marker as it starts.
            raise PoolIsGone("its pool was stopped")
        return find_contact(self.path)
