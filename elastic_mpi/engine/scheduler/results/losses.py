"""Deals with a copy that is lost, and with scattered data that has gone for good."""

from __future__ import annotations

import time

from distributed.scheduler import TaskState

from elastic_mpi.engine import wire
from elastic_mpi.engine.scheduler.results.copier import Copier
from elastic_mpi.engine.scheduler.results.keeper import Keeper
from elastic_mpi.engine.scheduler.resume import Resume
from elastic_mpi.engine.scheduler.state.pool import PoolState
from elastic_mpi.engine.scheduler.state.records import TaskRecord, WorkerRecord
from elastic_mpi.store.results.copies import Copy


class Losses:
    def __init__(self, state: PoolState, resume: Resume, keeper: Keeper, copier: Copier) -> None:
        self._state = state
        self._scheduler = state.scheduler
        self._resume = resume
        self._keeper = keeper
        self._copier = copier
        self._reports: dict[WorkerRecord, list[wire.Message]] = {}
        state.store.on_lost = self._on_copy_lost
        state.events.worker_leaving.subscribe(self._prepare_reports)
        state.events.worker_left.subscribe(self._send_reports)

    def recompute(self, results: list[TaskRecord]) -> None:
        stimulus_id = f"copy-lost-{time.time()}"
        for task in results:
            self._keeper.step_back(task)  # Dask would write to the keeper as to a worker.
        self._scheduler.transitions({task.key: "released" for task in results}, stimulus_id)
        self._state.place_waiting_tasks(stimulus_id)

    def _on_copy_lost(self, copy: Copy) -> None:
        task = self._keeper.owner_of(copy)
        if task is None:
            self._resume.retention.withdraw(copy)
            return
        self._keeper.on_copy_lost(task)
        if not self._keeper.stands_in_for(task):
            self._copier.protect(task)
        elif task.ts.run_spec:
            self.recompute([task])
        else:
            self._give_up_scattered(task)

    def _give_up_scattered(self, task: TaskRecord) -> None:
        stimulus_id = f"copy-lost-{time.time()}"
        report = _report_of_loss(task.ts, "was in no worker, and its kept copy cannot be used")
        self._keeper.step_back(task)
        # Its users leave their workers first, as Dask miscounts one whose input it forgets.
        sent = [dts for dts in task.ts.waiters or () if dts.processing_on]
        self._scheduler.transitions({dts.key: "released" for dts in sent}, stimulus_id)
        self._scheduler.transitions({task.key: "forgotten"}, stimulus_id)
        self._scheduler.report(report)
        self._state.place_waiting_tasks(stimulus_id)

    def _prepare_reports(self, worker: WorkerRecord, _was_expected: bool) -> None:
        how = f"was lost with section {worker.place.section}, and had not been kept"
        self._reports[worker] = [
            _report_of_loss(ts, how)
            for ts in worker.ws.has_what
            if not ts.run_spec and not self._state.tasks[ts].copy and ts.who_has == {worker.ws}
        ]

    def _send_reports(self, worker: WorkerRecord) -> None:
        for report in self._reports.pop(worker):
            self._scheduler.report(report)


def _report_of_loss(ts: TaskState, how: str) -> wire.Message:
    """Make the message for clients. That must be before Dask forgets what depends on the data."""
    affected = {ts}
    stack = [ts]
    while stack:
        unfinished = {dts for dts in stack.pop().dependents if dts.state not in ("memory", "erred")}
        stack += unfinished - affected
        affected |= unfinished
    text = (
        f"The scattered data {ts.key!r} {how}. Scatter it again, and see that keeping is on and "
        "--keep-limit has room for it."
    )
    keys = [other.key for other in affected]
    return {"op": "cancelled-keys", "keys": keys, "reason": "scattered data lost", "msg": text}
