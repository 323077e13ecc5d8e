"""P2P shuffles and rechunks, which pin their outputs to workers and keep state outside Dask."""

from __future__ import annotations

import time
from collections.abc import Iterable
from typing import Any
from weakref import WeakKeyDictionary

from distributed import Scheduler
from distributed.core import Status
from distributed.scheduler import TaskState, WorkerState
from distributed.shuffle import ShuffleSchedulerPlugin
from distributed.shuffle._core import ShuffleSpec, barrier_key, id_from_key
from distributed.shuffle._exceptions import P2PConsistencyError

EXCUSES_PER_RESTART = 3


def is_barrier(ts: TaskState) -> bool:
    return id_from_key(ts.key) is not None


def stands_for_state(ts: TaskState) -> bool:
    """A transfer's or barrier's result is only a run number. The rows are on the workers."""
    if is_barrier(ts):
        return True
    # A transfer has one dependent. Looking at a few spares the walk for a widely used input.
    return len(ts.dependents) <= 4 and any(map(is_barrier, ts.dependents))


class PoolShuffles(ShuffleSchedulerPlugin):
    def __init__(self, scheduler: Scheduler) -> None:
        super().__init__(scheduler)
        self._excuses: WeakKeyDictionary[TaskState, int] = WeakKeyDictionary()  # by barrier

    def remove_worker(
        self, scheduler: Scheduler, worker: str, *, stimulus_id: str, **kwargs: Any
    ) -> None:
        super().remove_worker(scheduler, worker, stimulus_id=stimulus_id, **kwargs)
        for shuffle in self._archived_by_stimulus.get(stimulus_id, ()):
            if barrier := scheduler.tasks.get(barrier_key(shuffle.id)):
                self._excuses[barrier] = EXCUSES_PER_RESTART

    def restart_if_excused(self, ts: TaskState, error: str) -> None:
        """A task must not fail because it has met the remains of its shuffle's earlier run.

        A worker that has only just fetched an old transfer's result gives it as the new one's.
        """
        if error.startswith(P2PConsistencyError.__name__):
            for barrier in (ts, *ts.dependencies, *ts.dependents):
                if self._excuses.get(barrier):
                    self._excuses[barrier] -= 1
                    requeue(self.scheduler, barrier, f"inconsistent-{time.time()}")
                    return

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
