"""Keeps Dask's memory manager from dropping a mirror, as a replica that no task needs."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from distributed import Scheduler
from distributed.active_memory_manager import ActiveMemoryManagerExtension
from distributed.core import Status
from distributed.scheduler import TaskState, WorkerState

# This says whether a worker must keep its replica, given the others that are to be dropped.
IsNeeded = Callable[[TaskState, WorkerState, set[WorkerState]], bool]


class PoolMemoryManager(ActiveMemoryManagerExtension):
    def __init__(self, scheduler: Scheduler, is_needed: IsNeeded) -> None:
        super().__init__(scheduler)
        self._is_needed = is_needed

    def _find_dropper(
        self,
        ts: TaskState,
        candidates: set[WorkerState] | None,
        pending_drop: set[WorkerState],
        *args: Any,
        **kwargs: Any,
    ) -> WorkerState | None:
        holders = set(ts.who_has or ()) if candidates is None else candidates
        # A worker that waits its turn to be removed can be told nothing.
        present = (ws for ws in holders if ws.status is not Status.closing)
        spare = {ws for ws in present if not self._is_needed(ts, ws, pending_drop)}
        return super()._find_dropper(ts, spare, pending_drop, *args, **kwargs) if spare else None
