"""Places tasks that ask for resources without a walk over all workers, and a few at a time.

Dask would send a whole sweep to the first worker that has the resources. Here each thread has a
quota, and the rest wait in line. Not so under Dask's `no-workers-timeout`, which would fail them.
"""

from __future__ import annotations

from collections.abc import Hashable, Mapping

from distributed.scheduler import TaskState, WorkerState

from elastic_mpi.core.placement.pacing import resource_quota
from elastic_mpi.engine.scheduler.placement.lines import urgency_of
from elastic_mpi.engine.scheduler.state.pool import PoolState
from elastic_mpi.engine.scheduler.state.records import WorkerRecord

NEEDS_REMEMBERED = 64
MANY_TASKS = 100
FEW_INPUTS = 4  # With so few inputs for a whole sweep, it matters little where a task runs.


class ResourceIndex:
    """Remembers which workers have the resources for each need."""

    def __init__(self, state: PoolState) -> None:
        self._scheduler = state.scheduler
        self._by_need: dict[frozenset[tuple[str, float]], set[WorkerState]] = {}

    def valid_workers(self, ts: TaskState) -> set[WorkerState] | None:
        """Give the same answer as Dask's method of this name."""
        needs = ts.resource_restrictions
        if not needs or ts.worker_restrictions or ts.host_restrictions:
            return self._scheduler.valid_workers(ts)
        need = frozenset(needs.items())
        if need not in self._by_need:
            if len(self._by_need) == NEEDS_REMEMBERED:
                del self._by_need[next(iter(self._by_need))]
            workers = self._scheduler.workers.values()
            self._by_need[need] = {ws for ws in workers if supplies(ws, needs)}
        return self._by_need[need] & self._scheduler.running

    def update(self, ws: WorkerState) -> None:
        self.remove(ws)
        for need, workers in self._by_need.items():
            if supplies(ws, dict(need)):
                workers.add(ws)

    def remove(self, ws: WorkerState) -> None:
        for workers in self._by_need.values():
            workers.discard(ws)


class ResourceQuotas:
    """Hands out a sweep with `resources=` as Dask's queue does a plain one.

    Dask would send all its tasks to the first worker that has the resources. Each kind has its own
    quota, or tasks that wait for one resource would keep out those that ask for another.
    """

    def __init__(self, state: PoolState) -> None:
        self._scheduler = state.scheduler
        self._movable = state.assignments.movable
        self._full: dict[Hashable, set[WorkerState]] = {}
        # This is the urgency of the least urgent task of each kind that has filled a worker.
        self._least_urgent: dict[Hashable, tuple[float, ...]] = {}

    def applies_to(self, ts: TaskState) -> bool:
        if not ts.resource_restrictions or ts.loose_restrictions or ts.actor:
            return False
        if self._scheduler.no_workers_timeout is not None:  # Dask would fail those that wait.
            return False
        inputs = ts.group.dependencies
        has_few_inputs = len(inputs) <= FEW_INPUTS and sum(map(len, inputs)) <= FEW_INPUTS
        return has_few_inputs and len(ts.group) > MANY_TASKS

    def takers(self, ts: TaskState, kind: Hashable, workers: set[WorkerState]) -> set[WorkerState]:
        """Leave out the workers that are full, unless the task is more urgent than theirs."""
        if kind not in self._full or urgency_of(ts) < self._least_urgent[kind]:
            return workers
        return workers - self._full[kind]

    def charge(self, ts: TaskState, kind: Hashable, worker: WorkerRecord) -> None:
        most = resource_quota(ts.prefix.duration_average) * worker.ws.nthreads
        if self._unbegun(worker, kind) + 1 >= most:
            worker.refill_at[kind] = most // 2
            self._full.setdefault(kind, set()).add(worker.ws)
            self._least_urgent[kind] = max(self._least_urgent.get(kind, ()), urgency_of(ts))

    def reopen_if_low(self, worker: WorkerRecord) -> bool:
        """Reopen the quotas of which a worker has used half, and return whether there are any."""
        if not worker.refill_at:
            return False
        levels = worker.refill_at.items()
        low = [kind for kind, level in levels if self._unbegun(worker, kind) <= level]
        self.reopen(worker, low)
        return bool(low)

    def reopen(self, worker: WorkerRecord, kinds: list[Hashable]) -> None:
        for kind in kinds:
            del worker.refill_at[kind]
            self._full[kind].remove(worker.ws)
            if not self._full[kind]:
                del self._full[kind]
                del self._least_urgent[kind]

    def _unbegun(self, worker: WorkerRecord, kind: Hashable) -> int:
        return len(self._movable.get(worker, {}).get(kind, ()))


def supplies(ws: WorkerState, needs: Mapping[str, float]) -> bool:
    return all(name in ws.resources and ws.resources[name] >= needs[name] for name in needs)
