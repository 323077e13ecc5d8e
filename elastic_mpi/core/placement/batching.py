"""Decides how many rows of a sweep the pool holds at a time, and how many go into one task.

A task costs a few milliseconds, so quick rows share one. The task stops early if they turn slow.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

from elastic_mpi.core.pool.membership import SETTLE

TASK_SECONDS = 0.25  # A task begins no further row after this, so a loss undoes no more.
QUICK_ROW_SECONDS = 0.05
QUICK_OUTCOMES_WITHIN = 2 * TASK_SECONDS + SETTLE  # If none has come by then, the rows are slow.
MAX_ROWS_PER_TASK = 100
TASKS_PER_THREAD = 4  # This is more than one, so that a fleet sees a backlog to grow for.
FEW_TASKS = 32
MANY_TASKS = 1000
MOST_ROWS = 50_000
# The pool holds each outcome for a moment, in which as many quick tasks again can end.
QUICK_WINDOW_FACTOR = 2


@dataclass
class Batching:
    """Sizes a sweep's tasks by the duration of its rows and the threads of its pool."""

    threads: int = 0
    _row_seconds: float | None = None  # This is a moving average of successful rows.
    _working_since: float = math.inf

    def set_threads(self, threads: int, now: float) -> None:
        self.threads = threads
        if threads:
            self._working_since = min(self._working_since, now)

    def record_duration(self, seconds: float) -> None:
        if self._row_seconds is None:
            self._row_seconds = seconds
        else:
            self._row_seconds = 0.9 * self._row_seconds + 0.1 * seconds

    def window(self, now: float) -> int:
        """Return how many tasks the pool may hold.

        The number stays small for as long as more rows may yet be put into each task.
        """
        few = max(FEW_TASKS, TASKS_PER_THREAD * self.threads)
        many = max(MANY_TASKS, few)
        if self._row_seconds is None:
            return many if now - self._working_since > QUICK_OUTCOMES_WITHIN else few
        return many if self._row_seconds >= QUICK_ROW_SECONDS else few * QUICK_WINDOW_FACTOR

    def rows_per_task(self, rows_left: int) -> int:
        if self._row_seconds is None or self._row_seconds >= QUICK_ROW_SECONDS:
            return 1
        tasks = max(FEW_TASKS, TASKS_PER_THREAD * self.threads)
        by_time = int(TASK_SECONDS / 2 / max(self._row_seconds, 1e-4))
        rows = min(rows_left, MOST_ROWS // QUICK_WINDOW_FACTOR)
        return max(1, min(MAX_ROWS_PER_TASK, by_time, rows // tasks))
