"""Puts the items that an attempt has taken from a `Queue` back, if its task runs again."""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from dask.typing import Key
from distributed import Scheduler
from distributed.scheduler import TaskState

from elastic_mpi.engine.scheduler.state.assignments import Assignments

# A task may serve a queue for weeks, so older items count as dealt with.
MAX_ITEMS = 10_000


@dataclass(slots=True)
class _Item:
    queue: Any  # its name
    record: Any
    is_held: bool = False  # It is a future, and the queue holds it again.

    @property
    def key(self) -> Key | None:
        return self.record["value"] if self.record["type"] == "Future" else None


class TakenItems:
    def __init__(self, scheduler: Scheduler, assignments: Assignments) -> None:
        self._scheduler, self._assignments = scheduler, assignments
        self._queues = scheduler.extensions["queues"]
        self._taken: dict[TaskState, deque[_Item]] = {}

    def add(self, attempt: tuple[Key, int], name: Any, records: list[Any]) -> None:
        if assignment := self._assignments.current(*attempt):
            taken = self._taken.setdefault(assignment.ts, deque(maxlen=MAX_ITEMS))
            taken.extend(_Item(name, record) for record in records)

    def client_is_lost(self, keys: Collection[Key]) -> None:
        """Call this before the futures that it held are released."""
        held = set(keys) if self._taken else set()
        for item in itertools.chain.from_iterable(self._taken.values()):
            if item.key in held:
                self._hold(item)

    def are_dealt_with(self, ts: TaskState) -> None:
        """The task has ended or saved a checkpoint, or nobody wants it any more."""
        for item in self._taken.pop(ts, ()) if self._taken else ():
            if item.is_held:  # Not at once, as Dask may be in the middle of a transition.
                release = self._queues.future_release
                self._scheduler.loop.add_callback(release, item.queue, item.key, _owner(item))

    def will_run(self, ts: TaskState) -> None:
        """A future that the task had dropped is gone, and is left out."""
        for item in reversed(self._taken.pop(ts, ())) if self._taken else ():
            if item.queue in self._queues.queues and (item.key is None or self._hold(item)):
                self.put_back(item.queue, [item.record])

    def put_back(self, name: Any, items: list[Any]) -> None:
        """At the front, and even if the queue has filled up, neither of which asyncio offers."""
        queue = self._queues.queues[name]
        queue._queue.extendleft(reversed(items))
        for _ in items:
            queue._wakeup_next(queue._getters)

    def _hold(self, item: _Item) -> bool:
        if not item.is_held and item.key in self._scheduler.tasks:
            item.is_held = True
            self._queues.future_refcount[item.queue, item.key] += 1
            self._scheduler.client_desires_keys([item.key], _owner(item))
        return item.is_held


def _owner(item: _Item) -> str:
    return f"queue-{item.queue}"
