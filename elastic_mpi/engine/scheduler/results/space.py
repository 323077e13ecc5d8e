"""The room that workers have been given for files that they are still writing."""

from __future__ import annotations

from typing import Any

from distributed.core import Status
from distributed.scheduler import TaskState, WorkerState

from elastic_mpi.store.results.copies import CopyStore, Space


class SpaceReservations:
    def __init__(self, store: CopyStore) -> None:
        self._store = store
        self._open: dict[TaskState, dict[str, tuple[Space, WorkerState]]] = {}

    def give(self, ts: TaskState, ws: WorkerState, size: int) -> dict[str, Any] | None:
        """The answer for the worker, or None if there is no room."""
        if (space := self._store.reserve(size)) is None:
            return None
        self._open.setdefault(ts, {})[space.name] = space, ws
        return {"name": space.name, "path": str(self._store.path_of(space))}

    def take(self, ts: TaskState, name: str) -> Space | None:
        """None if it has been withdrawn."""
        grant = self._open.get(ts, {}).pop(name, None)
        return grant[0] if grant else None

    def withdraw(self, ts: TaskState, name: str) -> None:
        if space := self.take(ts, name):
            self._store.give_back(space)

    def withdraw_all(self, ts: TaskState) -> None:
        for space, _ in self._open.pop(ts, {}).values():
            self._store.give_back(space)

    def tick(self) -> None:
        for ts, grants in list(self._open.items()):
            for name, (_, ws) in list(grants.items()):
                if ws.status is Status.closed or (
                    ts not in ws.processing and ts not in ws.has_what
                ):
                    self.withdraw(ts, name)
            if not grants:
                del self._open[ts]
