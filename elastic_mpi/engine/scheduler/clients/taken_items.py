"""Puts the items that an attempt has taken from a `Queue` back, if its task runs again."""

from __future__ import annotations

from collections import deque
from collections.abc import Collection
from dataclasses import dataclass
from itertools import chain
from typing import Any

from dask.typing import Key

from elastic_mpi.engine.scheduler.state.pool import PoolState
from elastic_mpi.engine.scheduler.state.records import TaskRecord

MAX_ITEMS = 10_000  # A task may serve a queue for weeks, so older items count as dealt with.


@dataclass(slots=True)
class _TakenItem:
    queue_name: Any
    record: Any
    is_held: bool = False  # It is a future, and the queue holds it again.

    @property
    def key(self) -> Key | None:
        return self.record["value"] if self.record["type"] == "Future" else None

    @property
    def holder(self) -> str:
        return f"queue-{self.queue_name}"


class TakenItems:
    def __init__(self, state: PoolState) -> None:
        self._state = state
        self._scheduler = state.scheduler
        self._queues = state.scheduler.extensions["queues"]
        self._taken: dict[TaskRecord, deque[_TakenItem]] = {}
        state.events.task_will_run.subscribe(self._put_all_back)
        state.events.task_forgotten.subscribe(self.settle)

    def add(self, attempt: tuple[Key, int], name: Any, records: list[Any]) -> None:
        if assignment := self._state.assignments.current(*attempt):
            taken = self._taken.setdefault(assignment.task, deque(maxlen=MAX_ITEMS))
            taken.extend(_TakenItem(name, record) for record in records)

    def hold_futures(self, keys: Collection[Key]) -> None:
        """Hold the taken futures among these keys, which a lost client is about to release."""
        released = set(keys) if self._taken else set()
        for item in chain.from_iterable(self._taken.values()):
            if item.key in released:
                self._hold(item)

    def settle(self, task: TaskRecord) -> None:
        """Count a task's items as dealt with. It has ended, has saved them, or is not wanted."""
        for item in self._taken.pop(task, ()):
            if item.is_held:
                # The release waits, since Dask may be in the middle of a transition.
                release = self._queues.future_release
                self._scheduler.loop.add_callback(release, item.queue_name, item.key, item.holder)

    def put_back(self, name: Any, records: list[Any]) -> None:
        """Put items at the front of a queue, even if it is full. asyncio offers neither."""
        queue = self._queues.queues[name]
        queue._queue.extendleft(reversed(records))
        for _ in records:
            queue._wakeup_next(queue._getters)

    def _put_all_back(self, task: TaskRecord) -> None:
        for item in reversed(self._taken.pop(task, ())):
            # A future that the task had dropped is gone, and is left out.
            if item.queue_name in self._queues.queues and (item.key is None or self._hold(item)):
                self.put_back(item.queue_name, [item.record])

    def _hold(self, item: _TakenItem) -> bool:
        if not item.is_held and item.key in self._scheduler.tasks:
            item.is_held = True
            self._queues.future_refcount[item.queue_name, item.key] += 1
            self._scheduler.client_desires_keys([item.key], item.holder)
        return item.is_held
