"""Works out when a section's job ends, and by when a drain must be over."""

from __future__ import annotations

import math
import time

from elastic_mpi.config.settings import Settings
from elastic_mpi.section.startup.world import World
from elastic_mpi.site.jobs import batch

DEFAULT_GRACE = 600.0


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
