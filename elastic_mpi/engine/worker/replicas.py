"""Keeps a worker from using a value that the scheduler has given up, as the next one may differ.

Dask knows a value only by its key, and frees only the replicas that it has heard of. Here a replica
also has the run id of the attempt that made its value, which comes with the order to fetch it.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping
from weakref import WeakKeyDictionary

from dask.typing import Key
from distributed import Worker
from distributed.worker_state_machine import (
    FreeKeysEvent,
    GatherDepSuccessEvent,
    StateMachineEvent,
    TaskState,
)

from elastic_mpi.engine import wire

WhoHas = Mapping[Key, Collection[str]]


class HeldReplicas:
    def __init__(self, worker: Worker) -> None:
        self._worker = worker
        self._state = worker.state
        self._run_ids: WeakKeyDictionary[TaskState, int | None] = WeakKeyDictionary()
        self._stale_transfers: set[Key] = set()
        self._fetch = worker.stream_handlers["acquire-replicas"]
        worker.stream_handlers["acquire-replicas"] = self._acquire
        worker.stream_handlers[wire.CURRENT_VALUES] = self._drop_others

    def before_task(self, task: wire.Message, inputs: wire.RunIds) -> None:
        """Drop all that Dask would take for a new task's result or inputs, but is older."""
        key = task["key"]
        who_has = task["who_has"]
        stimulus_id = task["stimulus_id"]
        if ts := self._state.tasks.get(key):
            self._drop(ts, stimulus_id)
        self._drop_unlisted(inputs, who_has, stimulus_id)
        # Dask never fetches these again if the task's own old value is in the same transfer.
        stale = self._stale_transfers
        if again := {each: who_has[each] for each in who_has if each in stale}:
            nbytes = {each: task["nbytes"][each] for each in again}
            self._fetch(who_has=again, nbytes=nbytes, stimulus_id=stimulus_id)

    def confirm(self, key: Key) -> None:
        """Tell the scheduler if a value that it has just listed here is missing.

        An order to free a value can cross a scatter of its key. Dask would then ask for ever.
        """
        if key not in self._worker.data and key not in self._state.actors:
            news = {"op": "release-worker-data", "key": key, "stimulus_id": "missing"}
            self._worker.batched_send(news)

    def note(self, run_ids: wire.RunIds) -> None:
        """Note which values the scheduler means by these keys, once Dask has made their tasks."""
        for key, run_id in run_ids.items():
            if ts := self._state.tasks.get(key):
                self._run_ids[ts] = run_id

    def run_ids_of(self, keys: Collection[Key]) -> wire.RunIds:
        tasks = self._state.tasks
        return {key: self._run_ids.get(tasks[key]) for key in keys if key in tasks}

    def filter_transfer(self, keys: Collection[Key], event: StateMachineEvent) -> StateMachineEvent:
        """Remove the stale values from the outcome of a transfer. Dask then fetches them anew."""
        for key in self._stale_transfers.intersection(keys):
            self._stale_transfers.remove(key)
            if isinstance(event, GatherDepSuccessEvent):
                event.data.pop(key, None)
        return event

    def on_new_coordinator(self) -> None:
        """Forget the run ids. A successor has none for the values that it has recovered."""
        self._run_ids.clear()

    def _acquire(
        self, who_has: WhoHas, run_ids: wire.RunIds, stimulus_id: str, **order: object
    ) -> None:
        self._drop_unlisted(run_ids, who_has, stimulus_id)
        self._fetch(who_has=who_has, stimulus_id=stimulus_id, **order)
        self.note(run_ids)

    def _drop_unlisted(self, run_ids: wire.RunIds, who_has: WhoHas, stimulus_id: str) -> None:
        for key, run_id in run_ids.items():
            # The scheduler lists a holder only if that has the right value.
            is_listed = key in self._worker.data and self._worker.contact_address in who_has[key]
            if not is_listed:
                self._drop_others({key: run_id}, stimulus_id)

    def _drop_others(self, run_ids: wire.RunIds, stimulus_id: str) -> None:
        for key, run_id in run_ids.items():
            ts = self._state.tasks.get(key)
            # A transfer that was cancelled may be of a task that has been forgotten since.
            if ts and (self._run_ids.get(ts) != run_id or ts.state == "cancelled"):
                self._drop(ts, stimulus_id)

    def _drop(self, ts: TaskState, stimulus_id: str) -> None:
        if ts in self._state.in_flight_tasks:
            self._stale_transfers.add(ts.key)
        elif ts.state == "memory":
            self._worker.handle_stimulus(FreeKeysEvent(keys=[ts.key], stimulus_id=stimulus_id))
