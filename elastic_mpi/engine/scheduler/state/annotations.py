"""How long one attempt of a task may run."""

from __future__ import annotations

import math
from typing import NamedTuple

from distributed.scheduler import TaskState, WorkerState

from elastic_mpi.config.units import format_duration, seconds_in
from elastic_mpi.engine.scheduler.state.workers import Roster
from elastic_mpi.store.journal.pool_log import PoolLog

TIMEOUT = "timeout"  # the annotation


class TimeLimit(NamedTuple):
    seconds: float | None
    source: str

    def __str__(self) -> str:
        return f"{format_duration(self.seconds or 0)} ({self.source})"


class TimeLimits:
    def __init__(self, default: float | None, roster: Roster, log: PoolLog) -> None:
        self._default, self._roster, self._log = default, roster, log

    def of(self, ts: TaskState | None, ws: WorkerState | None) -> TimeLimit:
        """The task's annotation, or else the limit of the worker's section, or else the pool's."""
        if ts and ts.annotations and TIMEOUT in ts.annotations:
            given = ts.annotations[TIMEOUT]
            try:
                return TimeLimit(_seconds(given), "its timeout annotation")
            except ValueError as error:
                self._log.warn(TIMEOUT, f"The annotation timeout={given!r} {error}. It is ignored.")
        entry = self._roster.supervised.get(ws) if ws else None
        own = entry.rank.hello.task_timeout if entry else None
        return TimeLimit(own or self._default, "--task-timeout")


def leniency(annotation: object) -> float:
    """One that cannot be read comes last, so that it is the one that is warned of."""
    try:
        return _seconds(annotation) or math.inf
    except ValueError:
        return math.inf


def _seconds(annotation: object) -> float | None:
    """None, 0 and infinity all mean no limit."""
    return None if annotation in (None, math.inf) else seconds_in(annotation) or None
