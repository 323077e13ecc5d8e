"""Which graph has made each task. `core/submissions.py` says what a mark is for."""

from __future__ import annotations

import itertools
import secrets
import sys
from collections.abc import Iterable

from distributed.scheduler import TaskState

from elastic_mpi.core.submissions import ANY_MARK


class Marks:
    def __init__(self) -> None:
        self._of: dict[TaskState, str] = {}
        self._passing: dict[TaskState, str] = {}  # they mean nothing to another coordinator
        self._nonce, self._numbers = secrets.token_hex(6), itertools.count()
        # After a change of coordinator: the marks that a task may have had under the last one.
        self._possible: dict[TaskState, list[frozenset[str]]] = {}

    def of(self, ts: TaskState) -> str | None:
        return self._of.get(ts)

    def for_a_worker(self, ts: TaskState) -> str:
        """A stock client's task has no mark, but a worker that wakes must be able to name it."""
        mark = self._of.get(ts) or self._passing.get(ts)
        return mark or self._passing.setdefault(ts, f"{self._nonce}.{next(self._numbers)}")

    def give(self, tasks: Iterable[TaskState], mark: str) -> None:
        if not mark.startswith(self._nonce):
            self._of.update(dict.fromkeys(tasks, sys.intern(mark)))

    def may_have_had(self, tasks: Iterable[TaskState], marks: frozenset[str]) -> None:
        for ts in tasks:
            self._possible.setdefault(ts, []).append(marks)

    def fits(self, ts: TaskState, mark: str | None) -> bool:
        """Whether what has this mark and the task's key is of this task."""
        if mark is None:
            return False
        possible = self._possible.get(ts, ())
        is_its_own = mark in (self._of.get(ts), self._passing.get(ts))
        return is_its_own or any(mark in m or ANY_MARK in m for m in possible)

    def may_come_from(self, ts: TaskState, marks: frozenset[str]) -> bool:
        return any(not marks.isdisjoint(possible) for possible in self._possible.get(ts, ()))

    def forget(self, ts: TaskState) -> None:
        self._of.pop(ts, None)
        self._passing.pop(ts, None)
        self._possible.pop(ts, None)

    def takeover_is_done(self) -> None:
        self._possible.clear()
