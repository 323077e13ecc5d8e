"""Ends a worker before the kernel or the batch system would end the whole job."""

from __future__ import annotations

import time
from collections.abc import Sequence

from elastic_mpi.config.units import format_size
from elastic_mpi.section.shared_state import SharedState
from elastic_mpi.site import linux
from elastic_mpi.site.shares import Share

CROWDED = 0.8  # of the job's memory: workers that are over their share pause
NEARLY_FULL = 0.9
REST = 10  # times as long as an exact reading took, before the next


class _Meter:
    """The memory of some processes. It takes the slow, exact reading only when that matters."""

    def __init__(self) -> None:
        self._overcount, self._due = 0, 0.0

    def read(self, pids: list[int], notable: float, fatal: float) -> int:
        """Above `notable` it rests on a recent exact reading, and above `fatal` on a new one."""
        bound, began = linux.resident_memory(pids), time.monotonic()
        if bound <= notable:
            return bound
        if began < self._due and bound - self._overcount <= fatal:
            return bound - self._overcount
        used = linux.charged_memory(pids)
        if used > fatal:  # pages count twice if their sharers end during a reading
            used = min(used, linux.charged_memory(pids))
        self._overcount = bound - used
        self._due = began + REST * (time.monotonic() - began)
        return used


class MemoryWatch:
    """Of one worker."""

    def __init__(
        self, share: Share, terminate: float, neighbours: Sequence[int], shared: SharedState
    ) -> None:
        self._share, self._terminate = share, terminate
        self._neighbours, self._shared = neighbours, shared
        self._own, self._job = _Meter(), _Meter()

    def objection(self, family: list[int]) -> str | None:
        """Why the worker whose processes are `family` must end, if it must."""
        share = self._share
        if not share.memory or not self._terminate:
            return None
        if share.hard_limit is None:
            return self._objection_of_the_job(family)
        allowed = self._terminate * share.hard_limit * (1 + self._shared.borrowed)
        if (used := self._own.read(family, allowed, allowed)) <= allowed:
            return None
        return (
            f"memory limit: a peak of {format_size(used)}, where --memory-limit is "
            f"{format_size(share.hard_limit)}"
        )

    def _objection_of_the_job(self, family: list[int]) -> str | None:
        job_memory = self._share.job_memory
        # If the job is nearly full, its largest worker is near or over its own share.
        if linux.resident_memory(family) < 0.7 * self._share.memory:
            self._shared.crowded = False
            return None
        families = [linux.with_descendants([rank]) for rank in self._neighbours]
        everyone = [pid for processes in families for pid in processes]
        total = self._job.read(everyone, CROWDED * job_memory, NEARLY_FULL * job_memory)
        self._shared.crowded = total > CROWDED * job_memory
        if total <= NEARLY_FULL * job_memory:
            return None
        used, largest = max((linux.charged_memory(pids[1:]), pids[1:]) for pids in families)
        if family[0] not in largest:
            return None
        return (
            f"memory limit: with a peak of {format_size(used)} it was the largest worker when the "
            f"job used {format_size(total)} of its {format_size(job_memory)}"
        )
