"""Attempts that Dask has let go of, and that still hold their threads.

Dask takes such a thread for free, and discards what it returns, even if the key is submitted again.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from dask.typing import Key
from distributed import Scheduler
from distributed.scheduler import TaskState, WorkerState

from elastic_mpi.engine import wire
from elastic_mpi.engine.scheduler.state.annotations import TimeLimits
from elastic_mpi.engine.scheduler.state.assignments import Assignment
from elastic_mpi.engine.scheduler.state.describe import describe_call
from elastic_mpi.engine.scheduler.state.sections import Clock
from elastic_mpi.engine.scheduler.state.workers import Roster


@dataclass(eq=False)
class Abandoned:
    key: Key
    call: str | None
    ws: WorkerState
    id: int
    started_at: float
    timeout: float | None
    has_seceded: bool


class AbandonedAttempts:
    def __init__(
        self, scheduler: Scheduler, roster: Roster, limits: TimeLimits, clock: Clock
    ) -> None:
        self._scheduler, self._roster, self._limits, self._clock = scheduler, roster, limits, clock
        self.by_id: dict[int, Abandoned] = {}
        self.by_worker: dict[WorkerState, list[Abandoned]] = {}
        self.of_live_tasks: dict[Key, Abandoned] = {}  # not of cancelled ones that had these keys

    def __iter__(self) -> Iterator[Abandoned]:
        return iter(list(self.by_id.values()))

    def left_dask(self, assignment: Assignment) -> None:
        """Call this while Dask still has the task on its worker."""
        ts, ws, started_at = assignment.ts, assignment.ws, assignment.started_at
        if started_at is not None and not assignment.has_returned:
            self._add(ts.key, ts, ws, assignment.id, started_at, ts in ws.long_running)

    def began_too_late(self, key: Key, run_id: int, worker: str) -> None:
        """The news of its start has crossed that of its release."""
        if ws := self._scheduler.workers.get(worker):
            self._add(key, self._scheduler.tasks.get(key), ws, run_id, self._clock(), False)

    def was_orphaned(self, key: Key, ws: WorkerState, run_id: int, started_at: float) -> None:
        """The last coordinator has sent it, and no task has claimed it."""
        self._add(key, None, ws, run_id, started_at, False)

    def ended(self, run_id: int, **_: object) -> None:
        if attempt := self.by_id.pop(run_id, None):
            self._drop(attempt)
            self.by_worker[attempt.ws].remove(attempt)
            if not self.by_worker[attempt.ws]:
                del self.by_worker[attempt.ws]
            self._scheduler.check_idle_saturated(attempt.ws)
            self._scheduler.stimulus_queue_slots_maybe_opened(stimulus_id="abandoned-ended")

    def worker_left(self, ws: WorkerState) -> None:
        for attempt in self.by_worker.pop(ws, ()):
            del self.by_id[attempt.id]
            self._drop(attempt)

    def forget(self, ts: TaskState) -> None:
        self.of_live_tasks.pop(ts.key, None)

    def _drop(self, attempt: Abandoned) -> None:
        if self.of_live_tasks.get(attempt.key) is attempt:
            del self.of_live_tasks[attempt.key]

    def threads_on(self, ws: WorkerState) -> int:
        return sum(not attempt.has_seceded for attempt in self.by_worker.get(ws, ()))

    def has_key(self, ws: WorkerState, key: Key) -> bool:
        return any(attempt.key == key for attempt in self.by_worker.get(ws, ()))

    def fill(self, ws: WorkerState) -> bool:
        return ws in self.by_worker and self.threads_on(ws) >= ws.nthreads

    def blocks(self, ws: WorkerState, key: Key) -> bool:
        """Whether that task could begin there only when one of these has ended."""
        return ws in self.by_worker and (self.fill(ws) or self.has_key(ws, key))

    def _add(
        self,
        key: Key,
        ts: TaskState | None,
        ws: WorkerState,
        run_id: int,
        started_at: float,
        has_seceded: bool,
    ) -> None:
        if self._roster.has_rank(ws) and run_id not in self.by_id:
            call = describe_call(ts.run_spec) if ts else None
            timeout = self._limits.of(ts, ws).seconds
            attempt = Abandoned(key, call, ws, run_id, started_at, timeout, has_seceded)
            self.by_id[run_id] = attempt
            if ts:
                self.of_live_tasks[key] = attempt
            self.by_worker.setdefault(ws, []).append(attempt)
            self._scheduler.worker_send(ws.address, wire.tell_of_end(key, run_id))
            self._scheduler.check_idle_saturated(ws)
