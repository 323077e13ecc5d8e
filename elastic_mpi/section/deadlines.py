"""Works out when a section's time is up, and when a closing worker's is."""

from __future__ import annotations

import math
import time

from elastic_mpi.config.settings import Settings
from elastic_mpi.section.world import World
from elastic_mpi.site.jobs import batch

DEFAULT_GRACE = 600.0
CLOSE_TIMEOUT = 30.0
UNRESPONSIVE_TIMEOUT = 5.0  # This is for a worker that does not even begin to close.
LEAST_TIMEOUT = 1.0


def job_ends_at(settings: Settings, world: World) -> float:
    """Return when the job ends, on the monotonic clock, or infinity if that is not known."""
    now = time.monotonic()
    job = batch.current_job()
    left = [job.ends_in] if job and job.ends_in else []
    if settings.walltime:
        left.append(settings.walltime - (time.time() - world.began_at))
    return now + min(left, default=math.inf)


def drain_deadline(settings: Settings, began_at: float, ends_at: float) -> float:
    """Return the end of a drain that began at `began_at`, in a job that ends at `ends_at`."""
    if settings.grace is not None:
        return min(began_at + settings.grace, ends_at)
    return ends_at if math.isfinite(ends_at) else began_at + DEFAULT_GRACE


def close_deadline(began_at: float, must_end_by: float, *, responds: bool) -> float:
    """Return when a closing worker is cut off. That leaves a moment to report it in the log."""
    timeout = CLOSE_TIMEOUT if responds else UNRESPONSIVE_TIMEOUT
    return max(began_at + LEAST_TIMEOUT, min(began_at + timeout, must_end_by - 0.5))
