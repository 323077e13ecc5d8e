"""Adapts Dask's own P2P shuffles and rechunks, which pin their outputs to workers."""

from __future__ import annotations

import time
from collections.abc import Iterable
from typing import Any
from weakref import WeakKeyDictionary

from distributed import Scheduler
from distributed.core import Status
from distributed.scheduler import TaskState
from distributed.shuffle import ShuffleSchedulerPlugin
from distributed.shuffle._core import ShuffleSpec, barrier_key, id_from_key
from distributed.shuffle._exceptions import P2PConsistencyError

from elastic_mpi.engine import carried
from elastic_mpi.engine.scheduler.state.records import WorkerRecord

EXCUSES_PER_RESTART = 3


class PoolShuffles(ShuffleSchedulerPlugin):
    def __init__(self, scheduler: Scheduler) -> None:
        super().__init__(scheduler)
        self._excuses_by_barrier: WeakKeyDictionary[TaskState, int] = WeakKeyDictionary()

    def remove_worker(
        self, scheduler: Scheduler, worker: str, *args: Any, stimulus_id: str, **kwargs: Any
    ) -> None:
        super().remove_worker(scheduler, worker, *args, stimulus_id=stimulus_id, **kwargs)
        for shuffle in self._archived_by_stimulus.get(stimulus_id, ()):
            if barrier := scheduler.tasks.get(barrier_key(shuffle.id)):
                self._excuses_by_barrier[barrier] = EXCUSES_PER_RESTART

    def restart_if_excused(self, ts: TaskState, error: str) -> None:
        """Keep a task from failing because it has met the remains of its shuffle's earlier start.

        A worker that has only just fetched an old transfer's result gives it as the new one's.
        """
        # The error is a `repr`, which begins with its class. The scheduler must not unpickle it.
        if error.partition("(")[0] == P2PConsistencyError.__name__:
            for barrier in (ts, *ts.dependencies, *ts.dependents):
                if self._excuses_by_barrier.get(barrier):
                    self._excuses_by_barrier[barrier] -= 1
                    self.start_again(barrier, f"inconsistent-{time.time()}")
                    return

    def restart_without(self, workers: Iterable[WorkerRecord]) -> None:
        """Start shuffles again now, without workers that are going to leave."""
        for worker in workers:
            self.remove_worker(self.scheduler, worker.address, stimulus_id=f"drain-{time.time()}")

    def is_active(self, barrier: TaskState) -> bool:
        return id_from_key(barrier.key) in self.active_shuffles

    def requeue(self, ts: TaskState, stimulus_id: str) -> None:
        """Take a task off its worker. If it is a P2P barrier, its shuffle has to start again."""
        if self.is_active(ts):
            self.start_again(ts, stimulus_id)
        else:
            self.scheduler.transitions({ts.key: "released"}, stimulus_id)

    def start_again(self, barrier: TaskState, stimulus_id: str) -> None:
        """Run all tasks of a barrier's shuffle again."""
        shuffle = id_from_key(barrier.key)
        if shuffle and barrier.state != "forgotten":
            self._restart_shuffle(shuffle, self.scheduler, stimulus_id=stimulus_id)

    def _calculate_worker_for(
        self, spec: ShuffleSpec[Any], *args: Any, **kwargs: Any
    ) -> dict[Any, str]:
        """Keep Dask from pinning outputs to draining workers, which would never run them."""
        barrier = self.scheduler.tasks[barrier_key(spec.id)]
        workers = self.scheduler.workers.values()
        staying = {ws.address for ws in workers if ws.status != Status.closing_gracefully}
        with carried.outputs_on(barrier, barrier.worker_restrictions or staying):
            return super()._calculate_worker_for(spec, *args, **kwargs)
