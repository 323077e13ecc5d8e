"""When a section's time is up, and a closing worker's."""

from __future__ import annotations

import math
import time

from elastic_mpi.config.settings import Settings
from elastic_mpi.section.world import World
from elastic_mpi.site.jobs import batch

DEFAULT_GRACE = 600.0
CLOSE_TIMEOUT = 30.0
DEAF_TIMEOUT = 5.0  # for a worker that does not even begin to close
LEAST_TIMEOUT = 1.0


def job_ends_at(settings: Settings, world: World) -> float:
    """On the monotonic clock, and infinite if it is not known."""
    now, job = time.monotonic(), batch.current_job()
    left = [job.ends_in] if job and job.ends_in else []
    if settings.walltime:
        left.append(settings.walltime - (time.time() - world.began_at))
    return now + min(left, default=math.inf)


def drain_deadline(settings: Settings, began_at: float, ends_at: float) -> float:
    if settings.grace is not None:
        return min(began_at + settings.grace, ends_at)
    return ends_at if math.isfinite(ends_at) else began_at + DEFAULT_GRACE


def close_deadline(began_at: float, must_end_by: float, *, responds: bool) -> float:
    """It leaves a moment before `must_end_by`, in which to say what was cut off."""
    patient = began_at + (CLOSE_TIMEOUT if responds else DEAF_TIMEOUT)
    return max(began_at + LEAST_TIMEOUT, min(patient, must_end_by - 0.5))
