"""An attempt is one execution of a task. Those that give no result are recorded."""

from __future__ import annotations

from dataclasses import dataclass
from enum import StrEnum

from elastic_mpi.core.pool.reasons import Ending


class Verdict(StrEnum):
    RAISED = "raised"  # costs one of Dask's own retries
    CRASHED = "crashed"  # costs one of allowed-failures
    BYSTANDER = "bystander"  # its worker crashed, but it was not running alone: free
    CANCELLED = "cancelled"  # free
    LOST = "lost"  # counts towards --max-losses only


@dataclass(frozen=True)
class Place:
    section: str
    rank: int | None  # None for a worker that no rank supervises
    host: str
    job: str | None = None
    log: str | None = None


@dataclass(frozen=True)
class FailedAttempt:
    place: Place
    seconds: float
    verdict: Verdict
    cause: str  # in words: "SIGSEGV (segmentation fault)", "exit code 7"
    stack: str = ""
    stderr: str = ""
    ending: Ending | None = None  # This is how its worker ended, if its rank reported that.
