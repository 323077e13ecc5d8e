"""Discards a transfer that was under way when its result was released, as the value may differ."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping

from dask.typing import Key
from distributed import Worker
from distributed.worker_state_machine import GatherDepSuccessEvent, StateMachineEvent

from elastic_mpi.engine import wire


class StaleTransfers:
    def __init__(self, worker: Worker) -> None:
        self._state = worker.state
        self._acquire = worker.stream_handlers["acquire-replicas"]
        self._stale: set[Key] = set()
        worker.stream_handlers["acquire-replicas"] = self._acquire_replicas

    def on_task(self, task: wire.Message) -> None:
        """Mark the stale transfers that a new task would take up again.

        Call this before Dask hears of the task.
        """
        if not self._state.in_flight_tasks:
            return
        if self._state.tasks.get(task["key"]) in self._state.in_flight_tasks:
            self._stale.add(task["key"])
        # Dask never fetches these again if the task's own old value is in the same transfer.
        if inputs := {key: task["who_has"][key] for key in self._cancelled(task["who_has"])}:
            nbytes = {key: task["nbytes"][key] for key in inputs}
            self._acquire_replicas(inputs, nbytes=nbytes, stimulus_id=task["stimulus_id"])

    def _acquire_replicas(self, who_has: Mapping[Key, object], **order: object) -> None:
        self._stale.update(self._cancelled(who_has))
        self._acquire(who_has=who_has, **order)

    def _cancelled(self, keys: Iterable[Key]) -> list[Key]:
        in_flight = self._state.in_flight_tasks.intersection(map(self._state.tasks.get, keys))
        return [ts.key for ts in in_flight if ts.state == "cancelled"]

    def filter_result(self, keys: Collection[Key], event: StateMachineEvent) -> StateMachineEvent:
        """Remove the stale values from the outcome of a transfer."""
        for key in self._stale.intersection(keys):
            self._stale.remove(key)
            if isinstance(event, GatherDepSuccessEvent):
                event.data.pop(key, None)
        return event
