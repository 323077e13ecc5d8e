"""Tasks without a worker, in a line for each kind, so that only the first of each is looked at."""

from __future__ import annotations

import operator
from collections.abc import Hashable, Iterator
from typing import Generic, NamedTuple, TypeVar

from distributed.collections import HeapSet
from distributed.scheduler import TaskState

K = TypeVar("K", bound=Hashable)


class QueueHead(NamedTuple, Generic[K]):
    kind: K
    ts: TaskState
    length: int  # of its line


class TaskQueues(Generic[K]):
    def __init__(self) -> None:
        self.kinds: dict[TaskState, K] = {}
        self._lines: dict[K, HeapSet[TaskState]] = {}

    def __bool__(self) -> bool:
        return bool(self.kinds)

    def add(self, ts: TaskState, kind: K) -> None:
        if ts in self.kinds and self.kinds[ts] != kind:
            self.discard(ts)
        if kind not in self._lines:
            self._lines[kind] = HeapSet(key=operator.attrgetter("priority"))
        self._lines[kind].add(ts)
        self.kinds[ts] = kind

    def discard(self, ts: TaskState) -> None:
        if ts in self.kinds:
            self._lines[kind := self.kinds.pop(ts)].discard(ts)
            if not self._lines[kind]:
                del self._lines[kind]

    def first(self, kind: K) -> TaskState | None:
        """Not in the middle of Dask's transitions, when a new task is not yet "no-worker"."""
        while line := self._lines.get(kind):
            if (ts := line.peek()).state == "no-worker":
                return ts
            self.discard(ts)
        return None

    def heads(self) -> list[QueueHead[K]]:
        """The earliest first."""
        firsts = [(kind, ts) for kind in list(self._lines) if (ts := self.first(kind))]
        heads = [QueueHead(kind, ts, len(self._lines[kind])) for kind, ts in firsts]
        return sorted(heads, key=lambda head: head.ts.priority or ())

    def in_order(self, kind: K) -> Iterator[TaskState]:
        return (ts for ts in self._lines[kind].sorted() if ts.state == "no-worker")
