"""Follows attempts that Dask has let go of, until their threads are free.

Dask takes such a thread for free, and discards what it returns, even if the key is submitted again.
"""

from __future__ import annotations

from collections.abc import Iterator

from dask.typing import Key
from distributed import Scheduler

from elastic_mpi.engine import wire
from elastic_mpi.engine.scheduler.state.annotations import TimeLimits
from elastic_mpi.engine.scheduler.state.describe import describe_call
from elastic_mpi.engine.scheduler.state.records import (
    AbandonedAttempt,
    Assignment,
    Stage,
    TaskRecord,
    WorkerRecord,
)
from elastic_mpi.engine.scheduler.state.sections import Clock


class AbandonedTable:
    def __init__(self, scheduler: Scheduler, limits: TimeLimits, clock: Clock) -> None:
        self._scheduler = scheduler
        self._limits = limits
        self._clock = clock
        self._by_run_id: dict[int, AbandonedAttempt] = {}

    def __iter__(self) -> Iterator[AbandonedAttempt]:
        return iter(list(self._by_run_id.values()))

    def __len__(self) -> int:
        return len(self._by_run_id)

    def get(self, run_id: int | None) -> AbandonedAttempt | None:
        return None if run_id is None else self._by_run_id.get(run_id)

    def abandon(self, assignment: Assignment) -> None:
        """Note an assignment's attempt, if it runs. Dask must still have the task on its worker."""
        if assignment.stage is Stage.RUNNING:
            assert assignment.started_at is not None
            self.add(
                assignment.task.key,
                assignment.task,
                assignment.worker,
                assignment.run_id,
                assignment.started_at,
                has_seceded=assignment.has_seceded,
            )

    def add(
        self,
        key: Key,
        task: TaskRecord | None,
        worker: WorkerRecord,
        run_id: int,
        started_at: float,
        *,
        has_seceded: bool = False,
    ) -> None:
        """Note an attempt, unless it is on a stock worker, which would never tell of its end."""
        if worker.supervisor is None or run_id in self._by_run_id:
            return
        call = describe_call(task.ts.run_spec) if task else None
        timeout = self._limits.of(task, worker).seconds
        attempt = AbandonedAttempt(
            key, task, call, worker, run_id, started_at, timeout, has_seceded
        )
        self._by_run_id[run_id] = attempt
        worker.abandoned.append(attempt)
        if task:
            task.abandoned = attempt
        self._scheduler.worker_send(worker.address, wire.report_end(key, run_id))
        self._scheduler.check_idle_saturated(worker.ws)

    def on_ended(self, run_id: int) -> None:
        if attempt := self.get(run_id):
            self._remove(attempt)
            self._scheduler.check_idle_saturated(attempt.worker.ws)
            self._scheduler.stimulus_queue_slots_maybe_opened(stimulus_id="abandoned-ended")

    def remove_all_on(self, worker: WorkerRecord) -> None:
        for attempt in list(worker.abandoned):
            self._remove(attempt)

    def _remove(self, attempt: AbandonedAttempt) -> None:
        del self._by_run_id[attempt.run_id]
        attempt.worker.abandoned.remove(attempt)
        if attempt.task and attempt.task.abandoned is attempt:
            attempt.task.abandoned = None
