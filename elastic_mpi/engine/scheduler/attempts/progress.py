"""Counts finished work, and writes it to the journal in batches."""

from __future__ import annotations

import time
from typing import Any

from distributed import Scheduler
from distributed.scheduler import TaskState

from elastic_mpi.core.pool.sections import PoolSection
from elastic_mpi.engine.scheduler.attempts.failures import Failures
from elastic_mpi.engine.scheduler.attempts.forecasts import Forecasts
from elastic_mpi.engine.scheduler.results.tracker import ResultTracker
from elastic_mpi.engine.scheduler.state.abandoned import AbandonedAttempts
from elastic_mpi.engine.scheduler.state.assignments import Assignments
from elastic_mpi.engine.scheduler.state.workers import Roster
from elastic_mpi.store.journal.events import Journal
from elastic_mpi.store.journal.pool_log import PoolLog


class Progress:
    def __init__(
        self,
        scheduler: Scheduler,
        roster: Roster,
        assignments: Assignments,
        abandoned: AbandonedAttempts,
        forecasts: Forecasts,
        failures: Failures,
        results: ResultTracker,
        journal: Journal,
        log: PoolLog,
    ) -> None:
        self._scheduler, self._roster, self._assignments = scheduler, roster, assignments
        self._failures, self._results, self._journal = failures, results, journal
        self._abandoned, self._forecasts, self._log = abandoned, forecasts, log
        self._finished = self._repeated = 0
        self._work: dict[str, list[float]] = {}
        self._repeats: dict[str, list[float]] = {}
        self._widest: dict[str, int] = {}
        self._since = time.time()
        self._totals: dict[str, Any] = {}

    @property
    def outcomes(self) -> int:
        return self._finished + self._repeated + self._failures.failed_tasks

    def add(
        self, ts: TaskState, section: str, seconds: float, threads: int, *, repeated: bool
    ) -> None:
        self._forecasts.add(ts, seconds)
        self._finished += not repeated
        self._repeated += repeated
        work = (self._repeats if repeated else self._work).setdefault(section, [0, 0.0])
        work[0] += 1
        work[1] += seconds * threads
        if threads > 1:
            self._widest[section] = max(threads, self._widest.get(section, 1))

    def is_busy(self, section: PoolSection) -> bool:
        """Whether it has a task, or has finished one since the last `record`."""
        workers = self._roster.all_of(section)
        has_finished = section.id in self._work or section.id in self._repeats
        return has_finished or any(ws.processing for ws in workers)

    def threads_of(self, section: PoolSection) -> list[int]:
        """Of each of its workers."""
        return [ws.nthreads for ws in self._roster.all_of(section)]

    def ready(self) -> int:
        """The tasks that have their inputs, and have not begun."""
        unbegun = len(self._assignments.by_key) - len(self._assignments.begun)
        return unbegun + len(self._scheduler.queued) + len(self._scheduler.unrunnable)

    def waiting(self) -> int:
        prefixes = self._scheduler.task_prefixes.values()
        return self.ready() + sum(prefix.states["waiting"] for prefix in prefixes)

    def record(self) -> None:
        if self._work or self._repeats:
            rare = {"repeated": self._repeats, "threads": self._widest}
            present = {name: by_section for name, by_section in rare.items() if by_section}
            self._journal.record("work", since=self._since, sections=self._work, **present)
        if self._repeats and (advice := self._results.advice()):
            text = f"The run keeps computing again what lost sections had finished. {advice}"
            self._log.warn("repeats", text)
        self._work, self._repeats, self._widest, self._since = {}, {}, {}, time.time()
        totals = {
            "tasks": {
                "waiting": self.waiting(),
                "running": len(self._assignments.begun) + len(self._abandoned.by_id),
                "finished": self._finished,
                "repeated": self._repeated,
                "failed": self._failures.failed_tasks,
            },
            "kept": self._results.totals(),
        }
        if totals != self._totals:
            self._totals = totals
            self._journal.record("totals", **totals)
