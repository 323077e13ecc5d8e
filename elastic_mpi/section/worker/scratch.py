"""Notices that the disk of the workers' scratch folders is full, and removes those folders."""

from __future__ import annotations

import contextlib
import logging
import os
import shutil
from concurrent.futures import Future

from elastic_mpi.config.units import format_size
from elastic_mpi.runtime.disk_threads import DiskThreads
from elastic_mpi.section.worker.handle import WorkerHandle

logger = logging.getLogger(__name__)

MEASURE_EVERY = 5.0
FULL_BELOW = 2**20
SPILL_REMEMBERED = 60.0
REMOVAL_TIMEOUT = 10.0  # The removal goes on, but the next worker no longer waits for the room.


class ScratchWatch:
    """Finds out whether a rank's worker can still write to its scratch folder.

    One rank of each host `measures` the free space. A quota shows only when a spill fails.
    """

    def __init__(self, *, measures: bool) -> None:
        self._measures = measures
        self._disk = DiskThreads(1)
        self._measuring: Future[str | None] | None = None
        self._due = 0.0
        self._cannot_measure = False
        self._full: str | None = None
        self._cannot_spill: str | None = None
        self._spill_failed_at = 0.0

    def trouble(self, worker: WorkerHandle | None, now: float) -> str | None:
        """Return what is wrong with the scratch disk, in words. This never waits for the disk."""
        self._collect_measurement()
        if worker and worker.scratch:
            folder = os.path.dirname(worker.scratch)
            if number := worker.shared.spill_error:
                worker.shared.spill_error = 0
                self._spill_failed_at = now
                self._cannot_spill = f"results cannot be spilled to {folder}: {os.strerror(number)}"
            if self._measures and now >= self._due and self._measuring is None:
                self._due = now + MEASURE_EVERY
                self._measuring = self._disk.submit(lambda: _measure(folder), MEASURE_EVERY)
        if now - self._spill_failed_at > SPILL_REMEMBERED:
            self._cannot_spill = None
        return self._cannot_spill or self._full

    def close(self) -> None:
        self._disk.close()

    def _collect_measurement(self) -> None:
        measuring = self._measuring
        if measuring is None or not measuring.done():
            return
        self._measuring = None
        try:
            self._full = measuring.result()
        except FileNotFoundError:  # The folder was removed, and the next worker makes it again.
            pass
        except Exception as error:
            if not self._cannot_measure:
                logger.warning("The free space for scratch files cannot be measured: %s", error)
            self._cannot_measure = True
        else:
            self._cannot_measure = False


def _measure(folder: str) -> str | None:
    total, _, free = shutil.disk_usage(folder)
    if total and free < min(FULL_BELOW, total / 10):
        return f"{folder} has no space left of its {format_size(total)}"
    return None


def remove_scratch(folder: str | None) -> Future[None]:
    """Begin to remove the scratch folder of a worker that has ended, if it had one.

    Each removal has a thread of its own, so that one that hangs does not hold up the next.
    """
    disk = DiskThreads(1)
    removal = disk.submit(lambda: _remove(folder), REMOVAL_TIMEOUT)
    removal.add_done_callback(_report_failed_removal)
    disk.close()
    return removal


def _remove(folder: str | None) -> None:
    if folder:
        shutil.rmtree(folder, ignore_errors=True)  # It goes on past a file that must stay.
        with contextlib.suppress(FileNotFoundError):
            os.unlink(f"{folder}.dirlock")
        with contextlib.suppress(FileNotFoundError):
            os.rmdir(folder)  # This raises if anything is left.


def _report_failed_removal(removal: Future[None]) -> None:
    if error := removal.exception():
        logger.warning("A worker's scratch folder cannot be removed: %s", error)
