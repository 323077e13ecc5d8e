"""Finds a worker that must end before the kernel or the batch system would end the whole job."""

from __future__ import annotations

import os
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from elastic_mpi.config.units import format_size
from elastic_mpi.section.worker.shared_state import SharedState
from elastic_mpi.site.checks.surroundings import MEMORY_FILE_SYSTEMS, file_system_of
from elastic_mpi.site.jobs.shares import Share, job_memory_in_use
from elastic_mpi.site.processes import linux, process_tree

CROWDED = 0.8  # Above this share of the job's memory, workers that are over their own share pause.
NEARLY_FULL = 0.9
FEW_FILES = 2**20  # Scratch files of up to so many bytes are not worth counting.
RANK_ITSELF = 50 * 10**6  # A rank uses about so many bytes beside its worker.
REST = 10  # After an exact reading, the next waits for so many times as long as that one took.


class _Meter:
    """Measures the memory of processes, and takes the slow, exact reading only when it matters."""

    def __init__(self) -> None:
        self._overcount = 0
        self._due = 0.0

    def read(self, pids: list[int], notable: float, fatal: float) -> int:
        """Return the bytes in use.

        Above `notable` the figure rests on a recent exact reading, and above `fatal` on a new one.
        """
        bound = linux.resident_memory(pids)
        began = time.monotonic()
        if bound <= notable:
            return bound
        if began < self._due and bound - self._overcount <= fatal:
            return bound - self._overcount
        used = linux.charged_memory(pids)
        if used > fatal:  # Pages count twice if their sharers end during a reading.
            used = min(used, linux.charged_memory(pids))
        self._overcount = bound - used
        self._due = began + REST * (time.monotonic() - began)
        return used


class _Files:
    """Measures a scratch folder that is in memory. One on a disk counts as 0."""

    def __init__(self) -> None:
        self._is_in_memory: bool | None = None
        self._size = 0
        self._due = 0.0

    def read(self, folder: str | None) -> int:
        if folder and self._is_in_memory is None:
            self._is_in_memory = file_system_of(Path(folder)) in MEMORY_FILE_SYSTEMS
        began = time.monotonic()
        if folder and self._is_in_memory and began >= self._due:
            self._size = sum(map(_size_of, _files_in(folder)))
            self._due = began + REST * (time.monotonic() - began)
        return self._size


def _files_in(folder: str) -> Iterator[str]:
    return (os.path.join(at, name) for at, _, names in os.walk(folder) for name in names)


def _size_of(path: str) -> int:
    try:
        return 512 * os.lstat(path).st_blocks
    except OSError:  # It has just been removed.
        return 0


class MemoryWatch:
    """Holds one worker to its memory limit, or else to what its job can spare on this node."""

    def __init__(
        self, share: Share, terminate: float, neighbours: Sequence[int | None], shared: SharedState
    ) -> None:
        self._share = share
        self._terminate = terminate
        self._shared = shared
        self._ranks = len(neighbours)
        self._visible = list(filter(None, neighbours))
        self._own = _Meter()
        self._job = _Meter()
        self._files = _Files()

    def check(self, family: list[int], scratch: str | None) -> str | None:
        """Return why the worker whose processes are `family` must end, or None."""
        share = self._share
        if not share.memory or not self._terminate:
            return None
        files = self._files.read(scratch)
        if share.hard_limit is None:
            return self._check_job(family, files)
        allowed = self._terminate * share.hard_limit * (1 + self._shared.borrowed)
        used = self._own.read(family, allowed, allowed)
        if used <= allowed:
            return self._check_job(family, files) if files > FEW_FILES else None
        return (
            f"memory limit: a peak of {format_size(used)}, where --memory-limit is "
            f"{format_size(share.hard_limit)}"
        )

    def _check_job(self, family: list[int], files: int) -> str | None:
        job_memory = self._share.job_memory
        fair = job_memory / self._ranks
        # If the job is nearly full, its largest worker is near or over an equal part of it.
        if linux.resident_memory(family) + files < 0.7 * fair:
            self._shared.crowded = False
            return None
        families = [process_tree.with_descendants([rank]) for rank in self._visible]
        everyone = [pid for processes in families for pid in processes]
        total = files + self._job.read(everyone, CROWDED * job_memory, NEARLY_FULL * job_memory)
        sees_all = len(families) == self._ranks and files <= FEW_FILES
        if not sees_all:  # The kernel also knows of other containers, and of other workers' files.
            total = max(total, job_memory_in_use(job_memory))
        self._shared.crowded = total > CROWDED * job_memory
        if total <= NEARLY_FULL * job_memory:
            return None
        used = linux.charged_memory(family) + files
        if sees_all:
            _, largest = max((linux.charged_memory(pids[1:]), pids[1:]) for pids in families)
            standing = "the largest worker" if family[0] in largest else None
        else:
            standing = "over its share" if used + RANK_ITSELF > NEARLY_FULL * fair else None
        in_files = f", {format_size(files)} of it in scratch files," if files > FEW_FILES else ""
        return standing and (
            f"memory limit: with a peak of {format_size(used)}{in_files} it was {standing} when "
            f"the job used {format_size(total)} of its {format_size(job_memory)}"
        )
