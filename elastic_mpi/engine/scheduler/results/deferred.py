"""Holds back the copies of quick results, and orders them as their workers have time."""

from __future__ import annotations

import time
from collections.abc import Collection

from elastic_mpi.core.results.ledger import Ledger
from elastic_mpi.core.results.pacing import CopyBacklog
from elastic_mpi.engine.scheduler.state.records import TaskRecord, WorkerRecord


class DeferredCopies:
    def __init__(self, ledger: Ledger[TaskRecord]) -> None:
        self._ledger = ledger
        self._backlogs: dict[WorkerRecord, CopyBacklog[TaskRecord]] = {}
        self._worker_of: dict[TaskRecord, WorkerRecord] = {}

    def add(self, task: TaskRecord, worker: WorkerRecord, seconds: float) -> None:
        self.forget(task)
        if worker not in self._backlogs:
            self._backlogs[worker] = CopyBacklog(time.monotonic())
        self._backlogs[worker].add(task, task.ts.get_nbytes(), seconds, time.monotonic())
        self._worker_of[task] = worker

    def forget(self, task: TaskRecord) -> None:
        if worker := self._worker_of.pop(task, None):
            self._backlogs[worker].discard(task)

    def measured(self, worker: WorkerRecord, nbytes: int, cpu_seconds: float) -> None:
        if backlog := self._backlogs.get(worker):
            backlog.measured(nbytes, cpu_seconds)

    def release_due(self, copying: Collection[WorkerRecord]) -> None:
        """Let the ledger plan the copies whose time has come. Some workers are still `copying`."""
        now = time.monotonic()
        for worker, backlog in list(self._backlogs.items()):
            if worker.has_left or self._ledger.repeats.is_costly:
                due = backlog.take_all()
            else:
                ws = worker.ws
                is_busy = len(ws.processing) - len(ws.long_running) >= ws.nthreads
                due = backlog.take_due(now, is_busy=is_busy, is_copying=worker in copying)
            for task in due:
                del self._worker_of[task]
                self._ledger.hurry(task)
            if not backlog and not due and worker not in copying:
                del self._backlogs[worker]
