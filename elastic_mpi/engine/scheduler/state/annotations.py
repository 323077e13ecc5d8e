"""Reads the annotations by which a task states its time limit, its duration and its width."""

from __future__ import annotations

import math
import numbers
from typing import NamedTuple

from distributed.scheduler import TaskState

from elastic_mpi.config.units import format_duration, seconds_in
from elastic_mpi.engine.scheduler.state.records import TaskRecord, WorkerRecord
from elastic_mpi.store.journal.pool_log import PoolLog

TIMEOUT = "timeout"
DURATION = "duration"
RANKS = "ranks"
SAME_NODE = "same_node"


class TimeLimit(NamedTuple):
    seconds: float | None
    source: str

    def __str__(self) -> str:
        return f"{format_duration(self.seconds or 0)} ({self.source})"


class TimeLimits:
    """Says how long an attempt may run, and warns of annotations that cannot be read."""

    def __init__(self, default: float | None, log: PoolLog) -> None:
        self._default = default
        self._log = log

    def of(self, task: TaskRecord | None, worker: WorkerRecord | None) -> TimeLimit:
        """Return the task's annotation, or else the limit of its section, or else the pool's."""
        annotations = task.ts.annotations if task else None
        if annotations and TIMEOUT in annotations:
            given = annotations[TIMEOUT]
            try:
                return TimeLimit(_seconds(given), "its timeout annotation")
            except ValueError as error:
                self._log.warn(TIMEOUT, f"The annotation timeout={given!r} {error}. It is ignored.")
        rank = worker.supervisor if worker else None
        of_section = rank.hello.task_timeout if rank else None
        return TimeLimit(of_section or self._default, "--task-timeout")

    def declared_duration(self, task: TaskRecord) -> float | None:
        annotations = task.ts.annotations
        declared = annotations.get(DURATION) if annotations else None
        if declared is None:
            return None
        try:
            return seconds_in(declared)
        except ValueError as error:
            self._log.warn(DURATION, f"The annotation duration={declared!r} {error}.")
            return None


def leniency(annotation: object) -> float:
    """Order timeouts. One that cannot be read comes last, so that it is kept and warned of."""
    try:
        return _seconds(annotation) or math.inf
    except ValueError:
        return math.inf


def _seconds(annotation: object) -> float | None:
    """Read a timeout. None, 0 and infinity all mean no limit."""
    return None if annotation in (None, math.inf) else seconds_in(annotation) or None


def width_of(ts: TaskState) -> int | None:
    """Return how many ranks a wide task asks for, or None if it does not ask in a valid way."""
    given = ts.annotations.get(RANKS) if ts.annotations else None
    return int(given) if isinstance(given, numbers.Integral) and int(given) > 0 else None


def check_width(ts: TaskState) -> None:
    given = ts.annotations.get(RANKS) if ts.annotations else None
    if given is not None and width_of(ts) is None:
        raise ValueError(f"The annotation ranks={given!r} must be a whole number, 1 or more.")


def needs_one_node(ts: TaskState) -> bool:
    return bool(ts.annotations and ts.annotations.get(SAME_NODE))
