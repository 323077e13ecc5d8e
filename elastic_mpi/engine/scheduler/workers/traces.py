"""What Dask would remember of each departed worker for ever."""

from __future__ import annotations

from distributed import Scheduler
from distributed.scheduler import WorkerState

from elastic_mpi.engine.compat.probe import works
from elastic_mpi.engine.compat.uses import Patch

THREAD_COUNTS_KEPT = 4096


def forget_traces_of(ws: WorkerState, scheduler: Scheduler) -> None:
    if works(Patch.EVENT_CLEANUP):
        scheduler._broker._topics.pop(ws.address, None)  # Dask only empties it
        if len(scheduler.total_nthreads_history) > THREAD_COUNTS_KEPT:
            _thin_out_thread_counts(scheduler)


def _thin_out_thread_counts(scheduler: Scheduler) -> None:
    """Every other one goes, but not the latest. Each span points to the one at its start."""
    counts = scheduler.total_nthreads_history
    counts[:] = [*counts[:-1:2], counts[-1]]
    spans = scheduler.extensions.get("spans")
    for span in spans.spans.values() if spans else ():
        span._total_nthreads_offset //= 2
