"""The table of tasks, and the one way to hold a task back."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Iterator

from dask.typing import Key
from distributed import Scheduler
from distributed.scheduler import TaskState

from elastic_mpi.engine.scheduler.state.events import Events
from elastic_mpi.engine.scheduler.state.records import NO_HOLDS, Hold, TaskRecord


class TaskTable:
    """Has a record for exactly those tasks that Dask has."""

    def __init__(self, scheduler: Scheduler, events: Events) -> None:
        self._scheduler = scheduler
        self._events = events
        self._records: dict[int, TaskRecord] = {}
        self._held: dict[Hold, dict[TaskRecord, None]] = {reason: {} for reason in Hold}

    def __iter__(self) -> Iterator[TaskRecord]:
        return iter(self._records.values())

    def __len__(self) -> int:
        return len(self._records)

    def __getitem__(self, ts: TaskState) -> TaskRecord:
        """Return the record of this very task. One that Dask has forgotten gets a blank one."""
        return self._records.get(id(ts)) or TaskRecord(ts, ts.key)

    def get(self, key: Key) -> TaskRecord | None:
        ts = self._scheduler.tasks.get(key)
        return None if ts is None else self._records[id(ts)]

    def find(self, keys: Iterable[Key]) -> list[TaskRecord]:
        """Return the records of those keys that have a task."""
        return list(filter(None, map(self.get, keys)))

    def of(self, tasks: Iterable[TaskState] | None) -> list[TaskRecord]:
        return [self[ts] for ts in tasks] if tasks else []

    def add(self, ts: TaskState) -> None:
        self._records[id(ts)] = TaskRecord(ts, ts.key)

    def remove(self, task: TaskRecord) -> None:
        self._events.task_forgotten(task)
        for reason in task.holds:
            del self._held[reason][task]
        task.holds = NO_HOLDS
        del self._records[id(task.ts)]

    def hold(self, task: TaskRecord, reason: Hold) -> None:
        """Keep a task from being placed. One that is on a worker stays there."""
        if task.ts.state != "forgotten":
            task.holds |= {reason}
            self._held[reason][task] = None

    def unhold(self, task: TaskRecord, reason: Hold) -> None:
        """Lift one hold, if the task has it. With the last, the task is placed again."""
        if reason in task.holds:
            task.holds = task.holds - {reason} or NO_HOLDS  # Each empty set would take 216 bytes.
            del self._held[reason][task]
            if not task.holds:
                self._events.task_unheld(task)

    def held(self, reason: Hold) -> list[TaskRecord]:
        return list(self._held[reason])

    def set_graph_id(self, tasks: Iterable[TaskRecord], graph_id: str) -> None:
        """Note which graph has made these tasks. `core/failover/submissions.py` says why."""
        graph_id = sys.intern(graph_id)
        for task in tasks:
            task.graph_id = graph_id

    def add_former_graph_ids(self, tasks: Iterable[TaskRecord], graph_ids: frozenset[str]) -> None:
        for task in tasks:
            task.former_graph_ids = task.former_graph_ids or []
            task.former_graph_ids.append(graph_ids)

    def clear_former_graph_ids(self) -> None:
        for task in self:
            task.former_graph_ids = None
