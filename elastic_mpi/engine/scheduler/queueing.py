"""Which worker gets the next task from the scheduler's queue."""

from __future__ import annotations

from distributed import Scheduler
from distributed.scheduler import TaskState, WorkerState

from elastic_mpi.core.pacing import prefetch_depth
from elastic_mpi.engine.carried import Carried
from elastic_mpi.engine.compat.probe import works
from elastic_mpi.engine.compat.uses import Patch

FEW_WORKERS = 64


class Queueing:
    def __init__(self, scheduler: Scheduler, prefetcher: Carried[WorkerState | None]) -> None:
        self._scheduler, self._prefetcher = scheduler, prefetcher
        self._prefetches, self._chooses = works(Patch.PREFETCH), works(Patch.QUEUE_CHOICE)
        self._emptiest: list[WorkerState] = []
        self._least_load = 0.0

    def choose(self) -> WorkerState | None:
        """None leaves the choice to Dask."""
        return self._prefetcher.value or (self._least_loaded() if self._chooses else None)

    def _least_loaded(self) -> WorkerState | None:
        """As Dask chooses, but without a walk over all workers for each task."""
        with_room = self._scheduler.idle_task_count
        while self._emptiest:
            ws = self._emptiest.pop()
            if ws in with_room and _load(ws) <= self._least_load:
                return ws
        if len(with_room) < FEW_WORKERS:
            return None
        self._least_load = min(map(_load, with_room))
        self._emptiest = [ws for ws in with_room if _load(ws) == self._least_load]
        return self._emptiest.pop()

    def prefetch(self, ws: WorkerState, done: TaskState, seconds: float) -> None:
        """A worker that has finished a quick task gets more of that kind than Dask would give."""
        scheduler, queued, prefix = self._scheduler, self._scheduler.queued, done.prefix
        if not (queued and self._prefetches):
            return
        depth = prefetch_depth(max(seconds, prefix.duration_average), done.nbytes) * ws.nthreads
        if 2 * len(ws.processing) >= depth or ws not in scheduler.running:
            return
        with self._prefetcher.set_to(ws):
            while queued and len(ws.processing) < depth and (ts := queued.peek()).prefix is prefix:
                scheduler.transitions({ts.key: "processing"}, "prefetch")
                if ts.state == "queued":  # this Dask has not asked us
                    return


def _load(ws: WorkerState) -> float:
    return len(ws.processing) / ws.nthreads
