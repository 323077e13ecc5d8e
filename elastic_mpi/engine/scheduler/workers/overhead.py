"""Bounds the time and memory that Dask spends on each worker, in a pool of thousands."""

from __future__ import annotations

from elastic_mpi.engine.compat.probe import works
from elastic_mpi.engine.compat.uses import Patch
from elastic_mpi.engine.scheduler.state.pool import PoolState
from elastic_mpi.engine.scheduler.state.records import WorkerRecord

MS_FOR_EACH_WORKER = 1.0
THREAD_COUNTS_KEPT = 4096


class Overhead:
    def __init__(self, state: PoolState) -> None:
        self._scheduler = state.scheduler
        self._monitor = state.scheduler.periodic_callbacks["monitor"]
        self._configured_ms = self._monitor.callback_time
        if works(Patch.EVENT_CLEANUP):
            state.events.worker_left.subscribe(self._forget_traces)

    def pace_monitor(self) -> None:
        """Slow Dask's monitor down, as it lists all open files, and each rank has three."""
        for_its_size = MS_FOR_EACH_WORKER * len(self._scheduler.workers)
        self._monitor.callback_time = max(self._configured_ms, for_its_size)

    def _forget_traces(self, worker: WorkerRecord) -> None:
        """Drop what Dask would remember of a departed worker for ever."""
        self._scheduler._broker._topics.pop(worker.address, None)
        counts = self._scheduler.total_nthreads_history
        if len(counts) > THREAD_COUNTS_KEPT:
            # Every other count goes, but not the latest. Each span points to the one at its start.
            counts[:] = [*counts[:-1:2], counts[-1]]
            spans = self._scheduler.extensions.get("spans")
            for span in spans.spans.values() if spans else ():
                span._total_nthreads_offset //= 2
