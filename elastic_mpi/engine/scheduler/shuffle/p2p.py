"""Dask's own P2P shuffles and rechunks, which pin their outputs to workers."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable
from typing import Any
from weakref import WeakKeyDictionary

from dask._task_spec import Alias
from distributed import Scheduler
from distributed.core import Status
from distributed.scheduler import TaskState, WorkerState
from distributed.shuffle import ShuffleSchedulerPlugin
from distributed.shuffle._core import ShuffleSpec, barrier_key, id_from_key
from distributed.shuffle._exceptions import P2PConsistencyError

from elastic_mpi.engine import carried

EXCUSES_PER_RESTART = 3

Requeue = Callable[[TaskState, str], None]  # `PoolShuffles.requeue`


def is_barrier(ts: TaskState) -> bool:
    return id_from_key(ts.key) is not None


def can_keep(ts: TaskState) -> bool:
    """Not an actor, nor a P2P transfer or barrier, which is only a number for rows on workers."""
    return not ts.actor and barrier_behind(ts) is None


def barrier_behind(ts: TaskState) -> TaskState | None:
    """The task itself if it is a barrier, and its shuffle's if it is a transfer."""
    if is_barrier(ts):
        return ts
    # A transfer has one dependent. Looking at a few spares the walk for a widely used input.
    for dts in ts.dependents if len(ts.dependents) <= 4 else ():
        is_next = is_barrier(dts) or isinstance(dts.run_spec, Alias)
        if is_next and (barrier := barrier_behind(dts)):
            return barrier
    return None


def transfers_of(barrier: TaskState) -> list[TaskState]:
    """One that Dask has fused with its input is behind an alias. Both are listed."""
    found = list(barrier.dependencies)
    for ts in found:
        if isinstance(ts.run_spec, Alias):
            found += ts.dependencies
    return found


class PoolShuffles(ShuffleSchedulerPlugin):
    def __init__(self, scheduler: Scheduler) -> None:
        super().__init__(scheduler)
        self._excuses: WeakKeyDictionary[TaskState, int] = WeakKeyDictionary()  # by barrier

    def remove_worker(
        self, scheduler: Scheduler, worker: str, *args: Any, stimulus_id: str, **kwargs: Any
    ) -> None:
        super().remove_worker(scheduler, worker, *args, stimulus_id=stimulus_id, **kwargs)
        for shuffle in self._archived_by_stimulus.get(stimulus_id, ()):
            if barrier := scheduler.tasks.get(barrier_key(shuffle.id)):
                self._excuses[barrier] = EXCUSES_PER_RESTART

    def restart_if_excused(self, ts: TaskState, error: str) -> None:
        """A task must not fail because it has met the remains of its shuffle's earlier start.

        A worker that has only just fetched an old transfer's result gives it as the new one's.
        """
        if error.startswith(P2PConsistencyError.__name__):
            for barrier in (ts, *ts.dependencies, *ts.dependents):
                if self._excuses.get(barrier):
                    self._excuses[barrier] -= 1
                    self.start_again(barrier, f"inconsistent-{time.time()}")
                    return

    def restart_without(self, workers: Iterable[WorkerState]) -> None:
        """Start shuffles again now, without workers that are going to leave."""
        for ws in workers:
            self.remove_worker(self.scheduler, ws.address, stimulus_id=f"drain-{time.time()}")

    def is_active(self, barrier: TaskState) -> bool:
        return id_from_key(barrier.key) in self.active_shuffles

    def requeue(self, ts: TaskState, stimulus_id: str) -> None:
        """Take a task off its worker. A P2P barrier's shuffle cannot survive that, so restarts."""
        if self.is_active(ts):
            self.start_again(ts, stimulus_id)
        else:
            self.scheduler.transitions({ts.key: "released"}, stimulus_id)

    def start_again(self, barrier: TaskState, stimulus_id: str) -> None:
        """Run all tasks of its shuffle again."""
        if barrier.state != "forgotten" and (shuffle := id_from_key(barrier.key)):
            self._restart_shuffle(shuffle, self.scheduler, stimulus_id=stimulus_id)

    def _calculate_worker_for(
        self, spec: ShuffleSpec[Any], *args: Any, **kwargs: Any
    ) -> dict[Any, str]:
        """Dask would pin outputs to draining workers too, which never run them."""
        barrier, workers = self.scheduler.tasks[barrier_key(spec.id)], self.scheduler.workers
        staying = {ws.address for ws in workers.values() if ws.status != Status.closing_gracefully}
        with carried.outputs_on(barrier, barrier.worker_restrictions or staying):
            return super()._calculate_worker_for(spec, *args, **kwargs)
