"""Which graph has made each task. `core/failover/submissions.py` says what a graph_id is for."""

from __future__ import annotations

import sys
from collections.abc import Iterable

from distributed.scheduler import TaskState

from elastic_mpi.core.failover.submissions import ANY_GRAPH


class GraphIds:
    def __init__(self) -> None:
        self._of: dict[TaskState, str] = {}
        # After a change of coordinator: the graph_ids that a task may have had under the last one.
        self._possible: dict[TaskState, list[frozenset[str]]] = {}

    def of(self, ts: TaskState) -> str | None:
        return self._of.get(ts)

    def give(self, tasks: Iterable[TaskState], graph_id: str) -> None:
        self._of.update(dict.fromkeys(tasks, sys.intern(graph_id)))

    def may_have_had(self, tasks: Iterable[TaskState], graph_ids: frozenset[str]) -> None:
        for ts in tasks:
            self._possible.setdefault(ts, []).append(graph_ids)

    def fits(self, ts: TaskState, graph_id: str | None) -> bool:
        """Whether what has this graph_id and the task's key is of this task."""
        if graph_id is None:
            return False
        possible = self._possible.get(ts, ())
        return graph_id == self._of.get(ts) or any(
            graph_id in m or ANY_GRAPH in m for m in possible
        )

    def may_come_from(self, ts: TaskState, graph_ids: frozenset[str]) -> bool:
        return any(not graph_ids.isdisjoint(possible) for possible in self._possible.get(ts, ()))

    def forget(self, ts: TaskState) -> None:
        self._of.pop(ts, None)
        self._possible.pop(ts, None)

    def takeover_is_done(self) -> None:
        self._possible.clear()
