"""P2P shuffles and rechunks, which pin their outputs to workers and keep state outside Dask."""

from __future__ import annotations

import time
from collections.abc import Iterable
from typing import Any

from distributed import Scheduler
from distributed.core import Status
from distributed.scheduler import TaskState, WorkerState
from distributed.shuffle import ShuffleSchedulerPlugin
from distributed.shuffle._core import ShuffleSpec, barrier_key, id_from_key


def is_barrier(ts: TaskState) -> bool:
    return id_from_key(ts.key) is not None


def stands_for_state(ts: TaskState) -> bool:
    """A transfer's or barrier's result is only a run number. The rows are on the workers."""
    if is_barrier(ts):
        return True
    # A transfer has one dependent. Looking at a few spares the walk for a widely used input.
    return len(ts.dependents) <= 4 and any(map(is_barrier, ts.dependents))


class PoolShuffles(ShuffleSchedulerPlugin):
    def _calculate_worker_for(self, spec: ShuffleSpec[Any]) -> dict[Any, str]:
        """Dask would pin outputs to draining workers too, which never run them."""
        barrier = self.scheduler.tasks[barrier_key(spec.id)]
        if barrier.worker_restrictions:
            return super()._calculate_worker_for(spec)
        barrier.worker_restrictions = {
            ws.address
            for ws in self.scheduler.workers.values()
            if ws.status is not Status.closing_gracefully
        }
        try:
            return super()._calculate_worker_for(spec)
        finally:
            barrier.worker_restrictions = None


def restart_shuffles_on(scheduler: Scheduler, workers: Iterable[WorkerState]) -> None:
    """Start them again now, without workers that are going to leave."""
    shuffles: PoolShuffles = scheduler.extensions["shuffle"]
    for ws in workers:
        shuffles.remove_worker(scheduler, ws.address, stimulus_id=f"drain-{time.time()}")


def requeue(scheduler: Scheduler, ts: TaskState, stimulus_id: str) -> None:
    """Take a task off its worker. A barrier's shuffle would not survive that, so it restarts."""
    if shuffle := id_from_key(ts.key):
        scheduler.extensions["shuffle"]._restart_shuffle(
            shuffle, scheduler, stimulus_id=stimulus_id
        )
    else:
        scheduler.transitions({ts.key: "released"}, stimulus_id)
