"""Which tasks are on which worker, and whether they have begun. Dask knows only the first."""

from __future__ import annotations

import time
from collections.abc import Hashable
from dataclasses import dataclass

from dask.typing import Key
from distributed.scheduler import TaskState, WorkerState

from elastic_mpi.engine.shuffles import is_barrier


@dataclass(eq=False, slots=True)
class Run:
    """One assignment of a task to a worker."""

    ts: TaskState
    ws: WorkerState
    id: int
    sent_at: float
    kind: Hashable  # tasks of one kind may run on the same workers
    fingerprint: str | None = None
    started_at: float | None = None

    @property
    def seconds(self) -> float | None:
        return None if self.started_at is None else time.monotonic() - self.started_at


def restrictions_of(ts: TaskState) -> Hashable:
    if not (ts.resource_restrictions or ts.worker_restrictions or ts.host_restrictions):
        return None
    return (
        frozenset((ts.resource_restrictions or {}).items()),
        frozenset(ts.worker_restrictions or ()),
        frozenset(ts.host_restrictions or ()),
        ts.loose_restrictions,
    )


class Runs:
    def __init__(self) -> None:
        self.by_key: dict[Key, Run] = {}
        # Those that have not begun and could go elsewhere: by worker and kind, oldest first.
        self.movable: dict[WorkerState, dict[Hashable, dict[Run, None]]] = {}

    def add(self, ts: TaskState, ws: WorkerState, kind: Hashable) -> Run:
        assert ts.run_id is not None
        run = self.by_key[ts.key] = Run(ts, ws, ts.run_id, time.monotonic(), kind)
        if not ts.actor and not is_barrier(ts):
            self.movable.setdefault(ws, {}).setdefault(kind, {})[run] = None
        return run

    def current(self, key: Key, worker: str, run_id: int | None) -> Run | None:
        """None for news of an earlier run."""
        run = self.by_key.get(key)
        return run if run and run.id == run_id and run.ws.address == worker else None

    def is_current(self, run: Run) -> bool:
        return self.by_key.get(run.ts.key) is run

    def start(self, run: Run) -> None:
        if run.started_at is None:
            run.started_at = time.monotonic()
            self.pin(run)

    def end(self, ts: TaskState) -> None:
        if run := self.by_key.pop(ts.key, None):
            self.pin(run)

    def pin(self, run: Run) -> None:
        """It is no longer one to move."""
        kinds = self.movable.get(run.ws)
        if kinds and run in (group := kinds.get(run.kind, {})):
            del group[run]
            if not group:
                del kinds[run.kind]
                if not kinds:
                    del self.movable[run.ws]
