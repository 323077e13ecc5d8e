"""What the scheduler file says to a client that has lost its coordinator."""

from __future__ import annotations

from concurrent.futures import Future
from pathlib import Path

from elastic_mpi.runtime.disk_threads import DiskThreads
from elastic_mpi.transport.scheduler_file import Contact, find_contact, read_stop_marker

TIMEOUT = 10.0


class PoolIsGone(Exception):
    """There is nothing to wait for. The text says why."""


class SuccessorFinder:
    """It reads on a thread, so that a disk that hangs does not keep a client from redialling."""

    def __init__(self, path: Path | None, campaign: str) -> None:
        self.path, self._campaign = path.absolute() if path else None, campaign
        self._disk = DiskThreads(1)
        self._reading: Future[Contact | None] | None = None
        self._contact: Contact | None = None

    def successor_to(self, epoch: int) -> str | None:
        """Its address, as of the last look. Each call asks for another."""
        if self._reading and self._reading.done():
            self._contact, self._reading = self._reading.result(), None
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
        if read_stop_marker(self.path):  # a coordinator removes any earlier one as it starts
            raise PoolIsGone("its pool was stopped")
        return find_contact(self.path)
