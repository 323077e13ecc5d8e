"""Counts a worker's replica only if it is of the value that its task has now.

A result may be lost and computed again while the news of a replica is on its way. So a worker is
told the run id of each value that it is to fetch, and repeats it in that news.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable

from dask.typing import Key
from distributed.scheduler import TaskState

from elastic_mpi.engine import wire
from elastic_mpi.engine.scheduler.state.pool import PoolState


class Replicas:
    def __init__(self, state: PoolState) -> None:
        self._scheduler = state.scheduler

    def request(self, worker: str, keys: Iterable[Key], stimulus_id: str) -> None:
        """Have a supervised worker fetch these results."""
        tasks = [self._scheduler.tasks[key] for key in keys]
        who_has = {ts.key: [ws.address for ws in ts.who_has or ()] for ts in tasks}
        nbytes = {ts.key: ts.nbytes for ts in tasks}
        order = wire.acquire_replicas(who_has, nbytes, run_ids_of(tasks), stimulus_id)
        self._scheduler.stream_comms[worker].send(order)

    def on_fetched(
        self,
        worker: str,
        keys: Collection[Key],
        stimulus_id: str,
        run_ids: wire.RunIds | None = None,
    ) -> None:
        """Take Dask's `add-keys`, in which a stock worker gives no run ids."""
        tasks = self._scheduler.tasks
        outdated = {
            key: tasks[key].run_id
            for key, run_id in (run_ids or {}).items()
            if key in tasks and tasks[key].run_id != run_id
        }
        if outdated:
            self._scheduler.worker_send(worker, wire.current_values(outdated, stimulus_id))
        current = [key for key in keys if key not in outdated]
        self._scheduler.add_keys(worker, current, stimulus_id)


def run_ids_of(tasks: Iterable[TaskState]) -> wire.RunIds:
    return {ts.key: ts.run_id for ts in tasks}
