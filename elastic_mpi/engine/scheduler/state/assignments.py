"""Which tasks are on which worker, and whether they have begun. Dask knows only the first."""

from __future__ import annotations

import pickle
import time
from collections.abc import Hashable
from dataclasses import dataclass

from dask.typing import Key
from distributed import Scheduler
from distributed.scheduler import TaskState, WorkerState

from elastic_mpi.engine.scheduler.resume.origins import Origin
from elastic_mpi.engine.scheduler.shuffle.p2p import is_barrier
from elastic_mpi.engine.scheduler.state.sections import Clock


@dataclass(eq=False, slots=True)
class Assignment:
    """A task that was sent to a worker. It becomes an attempt if the worker begins it."""

    ts: TaskState
    ws: WorkerState
    id: int  # Dask's `run_id`
    sent_at: float
    kind: Hashable  # tasks of one kind may run on the same workers
    size: int = 0  # of the task as it was sent, if that is known
    origin: Origin | None = None
    started_at: float | None = None
    has_returned: bool = False  # its outcome has come, and may be held for a moment


def fail_attempt(
    scheduler: Scheduler, assignment: Assignment, error: Exception, summary: str, seconds: float
) -> None:
    """Take a task off its worker, and tell Dask that it has raised this error there."""
    key, worker, now = assignment.ts.key, assignment.ws.address, time.time()
    scheduler.worker_send(worker, {"op": "free-keys", "keys": [key], "stimulus_id": "failed"})
    scheduler.handle_task_erred(
        key,
        stimulus_id="failed",
        worker=worker,
        run_id=assignment.id,
        exception=pickle.dumps(error),
        traceback=None,
        exception_text=f"{type(error).__name__}: {summary}",
        traceback_text=f"{error}\n\n",
        # For Dask's task stream.
        startstops=[{"action": "compute", "start": now - seconds, "stop": now}],
        status="error",
        thread=0,
    )


Group = dict[Assignment, None]  # of one worker and kind, oldest first


class Assignments:
    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self.by_key: dict[Key, Assignment] = {}
        self.begun: dict[Assignment, None] = {}
        # Those that have not begun and could go elsewhere.
        self.movable: dict[WorkerState, dict[Hashable, Group]] = {}

    def add(self, ts: TaskState, ws: WorkerState, kind: Hashable) -> Assignment:
        assert ts.run_id is not None
        assignment = self.by_key[ts.key] = Assignment(ts, ws, ts.run_id, self._clock(), kind)
        if not ts.actor and not is_barrier(ts):
            self.movable.setdefault(ws, {}).setdefault(kind, {})[assignment] = None
        return assignment

    def current(self, key: Key, run_id: int | None) -> Assignment | None:
        """None for news of an earlier one."""
        assignment = self.by_key.get(key)
        return assignment if assignment and assignment.id == run_id else None

    def is_current(self, assignment: Assignment) -> bool:
        return self.by_key.get(assignment.ts.key) is assignment

    def start(self, assignment: Assignment, ago: float = 0.0) -> None:
        if assignment.started_at is None:
            assignment.started_at = self._clock() - ago
            self.begun[assignment] = None
            self.pin(assignment)

    def read_heartbeat(self, ws: WorkerState) -> None:
        """All that tells what a stock worker has begun."""
        for ts, seconds in ws.executing.items():
            if (assignment := self.by_key.get(ts.key)) and assignment.ws is ws:
                self.start(assignment, seconds)

    def age_of(self, assignment: Assignment) -> float:
        return 0.0 if assignment.started_at is None else self._clock() - assignment.started_at

    def running_on(self, ws: WorkerState) -> list[Assignment]:
        assigned = (self.by_key[ts.key] for ts in ws.processing)
        return [assignment for assignment in assigned if assignment in self.begun]

    def end(self, ts: TaskState) -> Assignment | None:
        if assignment := self.by_key.pop(ts.key, None):
            self.begun.pop(assignment, None)
            self.pin(assignment)
        return assignment

    def pin(self, assignment: Assignment) -> None:
        """It is no longer one to move."""
        kinds = self.movable.get(assignment.ws)
        if kinds and assignment in (group := kinds.get(assignment.kind, {})):
            del group[assignment]
            if not group:
                del kinds[assignment.kind]
                if not kinds:
                    del self.movable[assignment.ws]
