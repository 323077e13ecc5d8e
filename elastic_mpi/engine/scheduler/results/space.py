"""Tracks the room that workers have been given for files that they are still writing."""

from __future__ import annotations

from elastic_mpi.engine.scheduler.state.pool import PoolState
from elastic_mpi.engine.scheduler.state.records import TaskRecord, WorkerRecord
from elastic_mpi.engine.wire import FileGrant
from elastic_mpi.store.results.copies import Space


class SpaceReservations:
    def __init__(self, state: PoolState) -> None:
        self._store = state.store
        self._open: dict[TaskRecord, dict[str, tuple[Space, WorkerRecord]]] = {}

    def give(
        self, task: TaskRecord, worker: WorkerRecord, size: int, *, for_checkpoint: bool = False
    ) -> FileGrant | None:
        """Return the answer for the worker, or None if there is no room."""
        space = self._store.reserve(size, for_checkpoint=for_checkpoint)
        if space is None:
            return None
        self._open.setdefault(task, {})[space.name] = space, worker
        return {"name": space.name, "path": str(self._store.path_of(space))}

    def take(self, task: TaskRecord, name: str) -> Space | None:
        """Close a reservation and return its space, unless it has been withdrawn."""
        reservation = self._open.get(task, {}).pop(name, None)
        return reservation[0] if reservation else None

    def withdraw(self, task: TaskRecord, name: str) -> None:
        if space := self.take(task, name):
            self._store.release_space(space)

    def withdraw_all(self, task: TaskRecord) -> None:
        for space, _ in self._open.pop(task, {}).values():
            self._store.release_space(space)

    def tick(self) -> None:
        for task, reservations in list(self._open.items()):
            for name, (_, worker) in list(reservations.items()):
                has_it = task.ts in worker.ws.processing or task.ts in worker.ws.has_what
                if worker.has_left or not has_it:
                    self.withdraw(task, name)
            if not reservations:
                del self._open[task]
