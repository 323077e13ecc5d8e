"""Hands out a sweep with `resources=` a few tasks at a time, as Dask's queue does a plain one.

Dask would send them all to the first worker that has the resources.
"""

from __future__ import annotations

from collections.abc import Hashable

from distributed import Scheduler
from distributed.scheduler import TaskState, WorkerState

from elastic_mpi.core.placement.pacing import ration
from elastic_mpi.engine.scheduler.state.assignments import Assignments

MANY_TASKS = 100
FEW_INPUTS = 4  # for the whole sweep, so that it matters little where a task runs


class ResourceQuotas:
    def __init__(self, scheduler: Scheduler, assignments: Assignments) -> None:
        self._scheduler, self._movable = scheduler, assignments.movable
        # By kind, or tasks that wait for one resource would keep out those that ask for another.
        self._full: dict[Hashable, set[WorkerState]] = {}
        self._refill_at: dict[WorkerState, dict[Hashable, int]] = {}
        self._least_urgent: dict[Hashable, tuple[float, ...]] = {}  # that has filled a worker

    def apply_to(self, ts: TaskState) -> bool:
        if not ts.resource_restrictions or ts.loose_restrictions or ts.actor:
            return False
        if self._scheduler.no_workers_timeout is not None:  # Dask would fail those that wait
            return False
        inputs = ts.group.dependencies
        has_few_inputs = len(inputs) <= FEW_INPUTS and sum(map(len, inputs)) <= FEW_INPUTS
        return has_few_inputs and len(ts.group) > MANY_TASKS

    def takers(self, ts: TaskState, kind: Hashable, workers: set[WorkerState]) -> set[WorkerState]:
        """A more urgent task does not wait for a refill, so that it is the next to begin."""
        if kind not in self._full or _urgency(ts) < self._least_urgent[kind]:
            return workers
        return workers - self._full[kind]

    def give(self, ts: TaskState, kind: Hashable, ws: WorkerState) -> None:
        most = ration(ts.prefix.duration_average) * ws.nthreads
        if self._waiting(ws, kind) + 1 >= most:
            self._full.setdefault(kind, set()).add(ws)
            self._refill_at.setdefault(ws, {})[kind] = most // 2
            self._least_urgent[kind] = max(self._least_urgent.get(kind, ()), _urgency(ts))

    def runs_low(self, ws: WorkerState) -> bool:
        """Whether it has just ceased to be full of some kind."""
        if not (levels := self._refill_at.get(ws)):
            return False
        low = [kind for kind, level in levels.items() if self._waiting(ws, kind) <= level]
        self._release(ws, low)
        return bool(low)

    def worker_left(self, ws: WorkerState) -> None:
        self._release(ws, list(self._refill_at.get(ws, ())))

    def _waiting(self, ws: WorkerState, kind: Hashable) -> int:
        return len(self._movable.get(ws, {}).get(kind, ()))

    def _release(self, ws: WorkerState, kinds: list[Hashable]) -> None:
        for kind in kinds:
            self._full[kind].remove(ws)
            del self._refill_at[ws][kind]
            if not self._full[kind]:
                del self._full[kind], self._least_urgent[kind]
        if not self._refill_at.get(ws):
            self._refill_at.pop(ws, None)


def _urgency(ts: TaskState) -> tuple[float, ...]:
    """The user's priority and the order of submission. The lowest goes first."""
    return (ts.priority or ())[:2]
