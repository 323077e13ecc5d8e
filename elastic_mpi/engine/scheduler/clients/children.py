"""Holds the tasks that a task has submitted, from the loss of its worker to its next attempt.

Only the client of the parent's worker wants these children, so Dask would release them with it.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterable

from dask.typing import Key

from elastic_mpi.engine.scheduler.clients.callers import Callers
from elastic_mpi.engine.scheduler.state.pool import PoolState
from elastic_mpi.engine.scheduler.state.records import TaskRecord

HOLDER = "children-of-lost-tasks"  # This is a client in name only, as Dask has one for each queue.


class Children:
    def __init__(self, state: PoolState, callers: Callers) -> None:
        self._state = state
        self._scheduler = state.scheduler
        self._callers = callers
        self._wanted: dict[str, dict[TaskRecord, set[Key]]] = {}  # A client wants these for each.
        self._held: dict[TaskRecord, set[Key]] = {}  # `HOLDER` wants these for each parent.
        self._parent_counts: Counter[Key] = Counter()
        self._unassigned: dict[str, set[Key]] = {}  # The parents of these are not known yet.

    def before_graph(self, keys: Iterable[Key]) -> None:
        """Let go of children that wait for a lost worker, so that they take the new `workers=`."""
        held = self._state.tasks.find(self._parent_counts.keys() & keys) if self._held else ()
        stuck = {t.key for t in held if t.ts.state == "no-worker" and t.ts.worker_restrictions}
        if stuck:
            for parent in self._held:
                self._let_go(parent, stuck)

    def after_graph(self, client: str, submitter: Key | None, keys: set[Key]) -> None:
        named = None if submitter is None else self._state.tasks.get(submitter)
        parents = (
            self._tasks_behind(client) if submitter is None else self._as_parent(named, client)
        )
        if not (named and named.is_unfinished) and self._is_early(client):
            self._unassigned.setdefault(client, set()).update(keys)
        for parent in parents:
            wanted = self._wanted.setdefault(client, {}).setdefault(parent, set())
            wanted.update(keys - {parent.key})
            self._held.setdefault(parent, set())
            self._let_go(parent, keys)  # The client wants them now.
            # The holder is made here, because Dask releases keys inside loops over its clients.
            self._scheduler.client_desires_keys([], HOLDER)

    def before_release(self, client: str, keys: Collection[Key], *, is_involuntary: bool) -> None:
        for parent, wanted in self._wanted.get(client, {}).items():
            released = wanted.intersection(keys)
            wanted -= released
            if is_involuntary and parent.is_unfinished:
                self._hold(parent, released)

    def tick(self) -> None:
        for client in list(self._unassigned):
            if not self._is_early(client):
                self.after_graph(client, None, self._unassigned.pop(client))
        for parent in list(self._held):
            if not parent.is_unfinished:
                self._let_go(parent, set(self._held[parent]))
                del self._held[parent]
        for client, parents in list(self._wanted.items()):
            for parent in parents.keys() - self._held.keys():
                del parents[parent]
            if not parents or client not in self._scheduler.clients:
                del self._wanted[client]
        if not self._held:
            self._scheduler.clients.pop(HOLDER, None)

    def _is_early(self, client: str) -> bool:
        """Return whether a client's worker is unknown, or runs tasks not yet replayed."""
        homes = self._callers.homes_of(client)
        return self._callers.awaits_home(client) or any(home.runs_an_orphan for home in homes)

    def _tasks_behind(self, client: str) -> list[TaskRecord]:
        """Return all tasks that may have submitted a graph from a coroutine or their own thread."""
        return [
            assignment.task
            for worker in self._callers.homes_of(client)
            for assignment in self._state.assignments.on(worker)
            if assignment.started_at is not None or not worker.supervisor
        ]

    def _as_parent(self, task: TaskRecord | None, client: str) -> list[TaskRecord]:
        if task is None or not task.is_unfinished:
            return []
        worker = task.assignment.worker if task.assignment else None
        if worker and worker.supervisor and not self._callers.homes_of(client):
            self._callers.add_client(client, worker)  # The task may have made its own `Client`.
        return [task]

    def _hold(self, parent: TaskRecord, keys: set[Key]) -> None:
        children = self._state.tasks.find(keys - self._held[parent])
        if new := [child.key for child in children if _may_have_progress(child)]:
            self._held[parent].update(new)
            self._parent_counts.update(new)
            self._scheduler.client_desires_keys(new, HOLDER)

    def _let_go(self, parent: TaskRecord, keys: set[Key]) -> None:
        keys = self._held[parent] & keys
        self._held[parent] -= keys
        self._parent_counts.subtract(keys)
        if unwanted := [key for key in keys if not self._parent_counts[key]]:
            for key in unwanted:
                del self._parent_counts[key]
            self._scheduler.client_releases_keys(unwanted, HOLDER)


def _may_have_progress(child: TaskRecord) -> bool:
    # One that no worker has seen is cheaper to submit again, as it may never be asked for.
    return not child.is_unfinished or child.ts.run_id is not None or bool(child.ts.dependencies)
