"""Which worker gets the next task from the scheduler's queue."""

from __future__ import annotations

from distributed import Scheduler
from distributed.scheduler import WorkerState

from elastic_mpi.core.placement.pacing import prefetch_depth
from elastic_mpi.engine.carried import Carried
from elastic_mpi.engine.compat.probe import works
from elastic_mpi.engine.compat.uses import Patch
from elastic_mpi.engine.scheduler.state.assignments import Assignment, Assignments
from elastic_mpi.engine.scheduler.state.loop_budget import LoopBudget
from elastic_mpi.engine.scheduler.state.workers import Roster

FEW_WORKERS = 64


class Queueing:
    def __init__(
        self,
        scheduler: Scheduler,
        roster: Roster,
        assignments: Assignments,
        turns: LoopBudget,
        prefetcher: Carried[WorkerState | None],
    ) -> None:
        self._scheduler, self._assignments, self._prefetcher = scheduler, assignments, prefetcher
        self._roster, self._turns = roster, turns
        self._prefetches, self._chooses = works(Patch.PREFETCH), works(Patch.QUEUE_CHOICE)
        self._emptiest: list[WorkerState] = []
        self._least_load = 0.0

    @property
    def must_wait(self) -> bool:
        """Whether tasks stay in the queue until the next turn of the loop."""
        return self._turns.is_spent and not self._prefetcher.value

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

    def prefetch(self, done: Assignment, seconds: float) -> None:
        """A worker that has finished a quick task gets more of that kind than Dask would give."""
        scheduler, ws, prefix = self._scheduler, done.ws, done.ts.prefix
        if not ((queued := scheduler.queued) and self._prefetches):
            return
        duration, nbytes = max(seconds, prefix.duration_average), done.ts.nbytes
        depth = prefetch_depth(duration, nbytes + done.size) * ws.nthreads
        if 2 * len(ws.processing) >= depth or ws not in scheduler.running:
            return
        if self._roster.is_withheld(ws):
            return
        with self._prefetcher.set_to(ws):
            while queued and len(ws.processing) < depth and (ts := queued.peek()).prefix is prefix:
                scheduler.transitions({ts.key: "processing"}, "prefetch")
                if (sent := self._assignments.by_key.get(ts.key)) is None:  # Dask has not asked us
                    break
                if sent.size > done.size:
                    depth = min(depth, prefetch_depth(duration, nbytes + sent.size) * ws.nthreads)
        scheduler.check_idle_saturated(ws)


def _load(ws: WorkerState) -> float:
    return len(ws.processing) / ws.nthreads
