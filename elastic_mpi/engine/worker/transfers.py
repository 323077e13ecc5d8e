"""Discards a transfer that was under way when its result was released, as it may differ now."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping

from dask.typing import Key
from distributed import Worker
from distributed.worker_state_machine import GatherDepSuccessEvent, StateMachineEvent

from elastic_mpi.engine import wire


class OldTransfers:
    def __init__(self, worker: Worker) -> None:
        self._state, self._acquire = worker.state, worker.stream_handlers["acquire-replicas"]
        self._void: set[Key] = set()
        worker.stream_handlers["acquire-replicas"] = self._acquire_replicas

    def task_comes(self, task: wire.Message) -> None:
        """Call this before Dask hears of the task, which would take up such a transfer again."""
        if not self._state.in_flight_tasks:
            return
        if self._state.tasks.get(task["key"]) in self._state.in_flight_tasks:
            self._void.add(task["key"])
        # Dask never fetches these again if the task's own old value is in the same transfer.
        if inputs := {key: task["who_has"][key] for key in self._cancelled(task["who_has"])}:
            nbytes = {key: task["nbytes"][key] for key in inputs}
            self._acquire_replicas(inputs, nbytes=nbytes, stimulus_id=task["stimulus_id"])

    def _acquire_replicas(self, who_has: Mapping[Key, object], **order: object) -> None:
        self._void.update(self._cancelled(who_has))
        self._acquire(who_has=who_has, **order)

    def _cancelled(self, keys: Iterable[Key]) -> list[Key]:
        in_flight = self._state.in_flight_tasks.intersection(map(self._state.tasks.get, keys))
        return [ts.key for ts in in_flight if ts.state == "cancelled"]

    def ended(self, keys: Collection[Key], event: StateMachineEvent) -> StateMachineEvent:
        for key in self._void.intersection(keys):
            self._void.remove(key)
            if isinstance(event, GatherDepSuccessEvent):
                event.data.pop(key, None)
        return event
