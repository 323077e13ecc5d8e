"""How long one attempt of a task may run."""

from __future__ import annotations

import math
from typing import NamedTuple

from distributed.scheduler import TaskState

from elastic_mpi.config.units import format_duration, seconds_in
from elastic_mpi.store.pool_log import PoolLog

TIMEOUT = "timeout"  # the annotation


class TimeLimit(NamedTuple):
    seconds: float | None
    source: str

    def __str__(self) -> str:
        return f"{format_duration(self.seconds or 0)} ({self.source})"


class TimeLimits:
    def __init__(self, default: float | None, log: PoolLog) -> None:
        self._default, self._log = TimeLimit(default, "--task-timeout"), log

    def of(self, ts: TaskState | None) -> TimeLimit:
        """An annotation of None, 0 or infinity lifts the pool's limit."""
        if ts is None or not ts.annotations or TIMEOUT not in ts.annotations:
            return self._default
        given = ts.annotations[TIMEOUT]
        try:
            seconds = None if given in (None, math.inf) else seconds_in(given)
        except ValueError as error:
            self._log.warn(TIMEOUT, f"The annotation timeout={given!r} {error}. It is ignored.")
            return self._default
        return TimeLimit(seconds or None, "its timeout annotation")
