"""Which workers have the resources that a task asks for. Dask walks all workers for each task."""

from __future__ import annotations

from collections.abc import Mapping

from distributed import Scheduler
from distributed.scheduler import TaskState, WorkerState

NEEDS_REMEMBERED = 64


class ResourceIndex:
    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._by_need: dict[frozenset[tuple[str, float]], set[WorkerState]] = {}

    def valid_workers(self, ts: TaskState) -> set[WorkerState] | None:
        """The same answer as Dask's."""
        scheduler, needs = self._scheduler, ts.resource_restrictions
        if not needs or ts.worker_restrictions or ts.host_restrictions:
            return scheduler.valid_workers(ts)
        if (need := frozenset(needs.items())) not in self._by_need:
            if len(self._by_need) == NEEDS_REMEMBERED:
                del self._by_need[next(iter(self._by_need))]
            self._by_need[need] = {ws for ws in scheduler.workers.values() if supplies(ws, needs)}
        return self._by_need[need] & scheduler.running

    def resources_changed(self, ws: WorkerState) -> None:
        self.worker_left(ws)
        for need, workers in self._by_need.items():
            if supplies(ws, dict(need)):
                workers.add(ws)

    def worker_left(self, ws: WorkerState) -> None:
        for workers in self._by_need.values():
            workers.discard(ws)


def supplies(ws: WorkerState, needs: Mapping[str, float]) -> bool:
    return all(name in ws.resources and ws.resources[name] >= needs[name] for name in needs)
