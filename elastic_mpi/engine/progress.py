"""Counts finished work, and writes it to the journal in batches."""

from __future__ import annotations

import time
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from elastic_mpi.engine.scheduler import PoolScheduler


class Progress:
    def __init__(self, scheduler: PoolScheduler) -> None:
        self._scheduler = scheduler
        self.finished = self.failed = 0
        self._work: dict[str, list[float]] = {}
        self._since = time.time()
        self._totals: dict[str, Any] = {}

    def add(self, section: str, seconds: float) -> None:
        self.finished += 1
        work = self._work.setdefault(section, [0, 0.0])
        work[0] += 1
        work[1] += seconds

    def has_work_of(self, section: str) -> bool:
        """Whether it has finished a task since the last `record`."""
        return section in self._work

    def backlog(self) -> tuple[int, int]:
        """The tasks that run or could, and the threads of the workers that are staying."""
        scheduler = self._scheduler
        tasks = len(scheduler.runs.by_key) + len(scheduler.queued) + len(scheduler.unrunnable)
        leaving = sum(ws.nthreads for ws in scheduler.roster.draining)
        return tasks, scheduler.total_nthreads - leaving

    def record(self) -> None:
        scheduler, journal = self._scheduler, self._scheduler.pool.journal
        if self._work:
            journal.record("work", since=self._since, sections=self._work)
        self._work, self._since = {}, time.time()
        unstarted = sum(
            len(group) for kinds in scheduler.runs.movable.values() for group in kinds.values()
        )
        running = len(scheduler.runs.by_key) - unstarted
        unready = sum(prefix.states["waiting"] for prefix in scheduler.task_prefixes.values())
        waiting = self.backlog()[0] - running + unready
        vault = scheduler.keeper.vault
        totals = {
            "tasks": {
                "waiting": waiting,
                "running": running,
                "finished": self.finished,
                "failed": self.failed,
            },
            "kept": {
                "results": len(scheduler.keeper.copies),
                "bytes": vault.used,
                "limit": vault.limit,
                "mirrored": len(scheduler.copier.mirrored),
                "reused": scheduler.resume.reused,
            },
        }
        if totals != self._totals:
            self._totals = totals
            journal.record("totals", **totals)
