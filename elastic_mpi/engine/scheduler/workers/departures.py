"""Removes a worker, and tells all who must know before and after Dask requeues its tasks."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterator

from distributed.core import Status

from elastic_mpi.core.pool.sections import Rank
from elastic_mpi.engine.scheduler.state.pool import PoolState
from elastic_mpi.engine.scheduler.state.records import WorkerRecord

STEPS_OF_A_REMOVAL = 3
WORKERS_WALKED_IN_A_STEP = 1000  # Dask walks over all the other workers for each that it removes.


class Departures:
    def __init__(self, state: PoolState) -> None:
        self._state = state
        self._scheduler = state.scheduler

    def dismiss(self, worker: WorkerRecord, reason: str) -> None:
        """Have a worker's rank leave, which would otherwise replace it."""
        if rank := worker.supervisor:
            self._state.sections.dismiss(rank, reason)

    def evict(self, rank: Rank) -> None:
        """Remove the workers of a rank that is gone or has lost them, though they are connected."""
        for worker in self._state.workers.of_rank(rank):
            self._state.workers.refresh(worker)
            if self._scheduler.status is Status.running:
                self._state.run_in_background(self.remove, worker)

    async def remove(self, worker: WorkerRecord) -> None:
        """Remove a worker and hang up, so that nothing is heard from it if it thaws."""
        if not worker.has_left:
            stream = self._scheduler.stream_comms[worker.address]
            stimulus_id = f"rank-gone-{time.time()}"
            await self._scheduler.remove_worker(worker.address, stimulus_id=stimulus_id)
            stream.abort()

    async def wait_for_turn(self, worker: WorkerRecord) -> None:
        """Spread the removal of thousands over many turns. The worker gets no task meanwhile."""
        if self._state.budget.is_spent:
            self._scheduler.handle_worker_status_change(Status.closing, worker.ws, "leaving")
        walk = len(self._scheduler.workers) // WORKERS_WALKED_IN_A_STEP
        await self._state.budget.wait_for(STEPS_OF_A_REMOVAL + walk)

    @contextlib.contextmanager
    def removing(self, worker: WorkerRecord, *, expected: bool) -> Iterator[None]:
        """Drop a worker's record, around the block in which Dask removes the worker."""
        state = self._state
        rank = worker.rank
        state.workers.remove(worker)
        state.events.worker_leaving(worker, expected)
        state.abandoned.remove_all_on(worker)
        if rank and worker.identity:
            state.sections.worker_left(rank, worker.serial)
        elif rank and rank.worker is not None and not state.workers.of_rank(rank):
            state.sections.worker_left(rank, rank.worker)  # That was the last of its guests.
        try:
            yield
        finally:
            state.events.worker_left(worker)
