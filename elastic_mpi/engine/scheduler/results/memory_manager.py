"""Dask's memory manager would drop a mirror within seconds, as a replica that no task needs."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from distributed import Scheduler
from distributed.active_memory_manager import ActiveMemoryManagerExtension
from distributed.core import Status
from distributed.scheduler import TaskState, WorkerState

# Whether a worker must keep its replica of a result, given the others that are to be dropped.
Needed = Callable[[TaskState, WorkerState, set[WorkerState]], bool]


class PoolMemoryManager(ActiveMemoryManagerExtension):
    def __init__(self, scheduler: Scheduler, needed: Needed) -> None:
        super().__init__(scheduler)
        self._needed = needed

    def _find_dropper(
        self,
        ts: TaskState,
        candidates: set[WorkerState] | None,
        pending_drop: set[WorkerState],
        *args: Any,
        **kwargs: Any,
    ) -> WorkerState | None:
        holders = set(ts.who_has or ()) if candidates is None else candidates
        # One that waits its turn to be removed can be told nothing.
        present = (ws for ws in holders if ws.status is not Status.closing)
        spare = {ws for ws in present if not self._needed(ts, ws, pending_drop)}
        return super()._find_dropper(ts, spare, pending_drop, *args, **kwargs) if spare else None
