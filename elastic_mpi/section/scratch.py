"""Notices that the disk of the workers' scratch folders is full."""

from __future__ import annotations

import contextlib
import os
import shutil
import threading

from elastic_mpi.config.units import format_size
from elastic_mpi.section.worker_handle import WorkerHandle

MEASURE_EVERY = 5.0
FULL_BELOW = 2**20
SPILL_REMEMBERED = 60.0


class ScratchWatch:
    def __init__(self, *, measures: bool) -> None:
        """One rank of each host `measures`. A quota shows only when a worker cannot spill."""
        self._measures = measures
        self._measuring: threading.Thread | None = None
        self._due = self._spill_failed_at = 0.0
        self._full: str | None = None
        self._cannot_spill: str | None = None

    def trouble(self, worker: WorkerHandle | None, now: float) -> str | None:
        if worker and worker.scratch:
            folder = os.path.dirname(worker.scratch)
            if number := worker.shared.spill_error:
                worker.shared.spill_error, self._spill_failed_at = 0, now
                self._cannot_spill = f"results cannot be spilled to {folder}: {os.strerror(number)}"
            is_busy = self._measuring and self._measuring.is_alive()  # the file system may hang
            if self._measures and now >= self._due and not is_busy:
                self._due = now + MEASURE_EVERY
                self._measuring = threading.Thread(target=self._measure, args=[folder], daemon=True)
                self._measuring.start()
        if now - self._spill_failed_at > SPILL_REMEMBERED:
            self._cannot_spill = None
        return self._cannot_spill or self._full

    def _measure(self, folder: str) -> None:
        with contextlib.suppress(OSError):  # it was removed, and the next worker makes it again
            total, _, free = shutil.disk_usage(folder)
            is_full = total and free < min(FULL_BELOW, total / 10)
            self._full = (
                f"{folder} has no space left of its {format_size(total)}" if is_full else None
            )
