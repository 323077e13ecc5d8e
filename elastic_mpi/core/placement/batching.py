"""How many rows of a sweep the pool holds at a time, and how many go into one task.

A task costs a few milliseconds, so quick rows share one. It stops early if they turn slow.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

from elastic_mpi.core.pool.membership import SETTLE

TASK_SECONDS = 0.25  # a task begins no further row after this, so a loss undoes no more
QUICK = 0.05
QUICK_OUTCOMES_WITHIN = 2 * TASK_SECONDS + SETTLE  # If none has come by then, the rows are slow.
LARGEST_TASK = 100
TASKS_PER_THREAD = 4  # more than one, so that a fleet sees a backlog to grow for
FEW_TASKS, MANY_TASKS = 32, 1000
MOST_ROWS = 50_000
# The pool holds each outcome for a moment, in which as many quick tasks again can end.
QUICK_WINDOW_FACTOR = 2


@dataclass
class Batching:
    threads: int = 0
    _seconds: float | None = None  # of recent rows that have succeeded
    _working_since: float = math.inf

    def pool_has(self, threads: int, now: float) -> None:
        self.threads = threads
        if threads:
            self._working_since = min(self._working_since, now)

    def row_took(self, seconds: float) -> None:
        self._seconds = seconds if self._seconds is None else 0.9 * self._seconds + 0.1 * seconds

    def window(self, now: float) -> int:
        """In tasks. It is small for as long as more rows may yet be put into each."""
        is_slow = self._seconds >= QUICK if self._seconds is not None else None
        has_waited = is_slow is None and now - self._working_since > QUICK_OUTCOMES_WITHIN
        least = MANY_TASKS if is_slow or has_waited else FEW_TASKS
        tasks = max(least, TASKS_PER_THREAD * self.threads)
        return tasks * QUICK_WINDOW_FACTOR if is_slow is False else tasks

    def rows_per_task(self, rows_left: int) -> int:
        if self._seconds is None or self._seconds >= QUICK:
            return 1
        tasks = max(FEW_TASKS, TASKS_PER_THREAD * self.threads)
        by_time = int(TASK_SECONDS / 2 / max(self._seconds, 1e-4))
        rows = min(rows_left, MOST_ROWS // QUICK_WINDOW_FACTOR)
        return max(1, min(LARGEST_TASK, by_time, rows // tasks))
