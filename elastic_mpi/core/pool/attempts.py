"""Records of failed attempts. An attempt is one execution of a task."""

from __future__ import annotations

from dataclasses import dataclass
from enum import StrEnum

from elastic_mpi.core.pool.reasons import EndReason


class Verdict(StrEnum):
    """The reason why an attempt gave no result, which decides what it costs the task."""

    RAISED = "raised"  # It costs one of Dask's own retries.
    CRASHED = "crashed"  # It costs one of allowed-failures.
    BYSTANDER = "bystander"  # Its worker crashed while other tasks ran too. That is free.
    CANCELLED = "cancelled"  # It is free.
    LOST = "lost"  # It counts only towards --max-losses.


@dataclass(frozen=True)
class Place:
    """The host, section and rank where an attempt ran."""

    section: str
    rank: int | None  # This is None for a worker that no rank supervises.
    host: str
    job: str | None = None
    log: str | None = None


@dataclass(frozen=True)
class FailedAttempt:
    """An attempt that gave no result. The field names are part of a stored format."""

    place: Place
    seconds: float
    verdict: Verdict
    cause: str  # This is in words, such as "SIGSEGV (segmentation fault)" or "exit code 7".
    stack: str = ""
    stderr: str = ""
    ending: EndReason | None = None  # This is how its worker ended, if its rank reported that.
