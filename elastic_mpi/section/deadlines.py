"""When a section's time is up."""

from __future__ import annotations

import math
import time

from elastic_mpi.config.settings import Settings
from elastic_mpi.section.world import World
from elastic_mpi.site import batch

DEFAULT_GRACE = 600.0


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
