"""Which graph has made each task. `core/submissions.py` says what a mark is for."""

from __future__ import annotations

import sys
from collections.abc import Iterable

from distributed.scheduler import TaskState

from elastic_mpi.core.submissions import ANY_MARK


class Marks:
    def __init__(self) -> None:
        self._of: dict[TaskState, str] = {}
        # After a change of coordinator: the marks that a task may have had under the last one.
        self._possible: dict[TaskState, list[frozenset[str]]] = {}

    def of(self, ts: TaskState) -> str | None:
        return self._of.get(ts)

    def give(self, tasks: Iterable[TaskState], mark: str) -> None:
        self._of.update(dict.fromkeys(tasks, sys.intern(mark)))

    def may_have_had(self, tasks: Iterable[TaskState], marks: frozenset[str]) -> None:
        for ts in tasks:
            self._possible.setdefault(ts, []).append(marks)

    def fits(self, ts: TaskState, mark: str | None) -> bool:
        """Whether what has this mark and the task's key is of this task."""
        if mark is None:
            return False
        possible = self._possible.get(ts, ())
        return mark == self._of.get(ts) or any(mark in m or ANY_MARK in m for m in possible)

    def may_come_from(self, ts: TaskState, marks: frozenset[str]) -> bool:
        return any(not marks.isdisjoint(possible) for possible in self._possible.get(ts, ()))

    def forget(self, ts: TaskState) -> None:
        self._of.pop(ts, None)
        self._possible.pop(ts, None)

    def takeover_is_done(self) -> None:
        self._possible.clear()
