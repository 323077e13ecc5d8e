"""Holds the tasks that a task has submitted, from the loss of its worker to its next attempt.

Only the client of the parent's worker wants these children, so Dask would release them with it.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterable

from dask.typing import Key
from distributed import Scheduler
from distributed.scheduler import TaskState

from elastic_mpi.engine.scheduler.clients.callers import Callers
from elastic_mpi.engine.scheduler.failover.recovered import RecoveredWork
from elastic_mpi.engine.scheduler.state.assignments import Assignments
from elastic_mpi.engine.scheduler.state.workers import Roster

HOLDER = "children-of-lost-tasks"  # a client in name only, as Dask has one for each queue
UNFINISHED = ("waiting", "queued", "no-worker", "processing")


class Children:
    def __init__(
        self,
        scheduler: Scheduler,
        roster: Roster,
        assignments: Assignments,
        callers: Callers,
        survivors: RecoveredWork,
    ) -> None:
        self._scheduler, self._roster, self._survivors = scheduler, roster, survivors
        self._assignments, self._callers = assignments, callers
        self._wanted: dict[str, dict[Key, set[Key]]] = {}  # by client, then by parent
        self._held: dict[Key, set[Key]] = {}  # by parent
        self._holds: Counter[Key] = Counter()  # for how many parents each child is held
        self._early: dict[str, set[Key]] = {}  # by client, until its worker's tasks are known

    def before_graph(self, keys: Iterable[Key]) -> None:
        """Let go of those that wait for a lost worker, so that they take the new `workers=`."""
        tasks = self._scheduler.tasks
        held = filter(None, map(tasks.get, self._holds.keys() & keys)) if self._holds else ()
        stuck = {ts.key for ts in held if ts.state == "no-worker" and ts.worker_restrictions}
        if stuck:
            for parent in self._held:
                self._let_go(parent, stuck)

    def after_graph(self, client: str, submitter: Key | None, keys: set[Key]) -> None:
        if (submitter is None or not self._is_unfinished(submitter)) and self._is_early(client):
            self._early.setdefault(client, set()).update(keys)
        for parent in self._parents(client, submitter):
            self._wanted.setdefault(client, {}).setdefault(parent, set()).update(keys - {parent})
            self._held.setdefault(parent, set())
            self._let_go(parent, keys)  # the client wants them now
            # Made here, as Dask releases keys from inside loops over its clients.
            self._scheduler.client_desires_keys([], HOLDER)

    def before_release(self, client: str, keys: Collection[Key], *, died: bool) -> None:
        """A worker that closes has its client give up every key, which no parent meant."""
        if not (parents := self._wanted.get(client)):
            return
        involuntary = died or self._callers.is_leaving(client)
        for parent, wanted in parents.items():
            released = wanted.intersection(keys)
            wanted -= released
            if involuntary and self._is_unfinished(parent):
                self._hold(parent, released)

    def tick(self) -> None:
        for client in list(self._early):
            if not self._is_early(client):
                self.after_graph(client, None, self._early.pop(client))
        for parent in list(self._held):
            if not self._is_unfinished(parent):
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
        """Its worker is not known yet, or runs tasks of the last coordinator that are not."""
        homes = self._callers.homes_of(client)
        return self._callers.awaits_home(client) or any(map(self._survivors.runs_on, homes))

    def _parents(self, client: str, submitter: Key | None) -> list[Key]:
        if submitter is None:  # a coroutine or a task's own thread, so any task of that worker
            workers = self._callers.homes_of(client)
            return [
                ts.key
                for ws in workers
                for ts in ws.processing
                if ws not in self._roster.supervised or self._has_begun(ts)
            ]
        if not self._is_unfinished(submitter):
            return []
        ws = self._scheduler.tasks[submitter].processing_on
        if ws and ws in self._roster.supervised and not self._callers.homes_of(client):
            self._callers.add_client(client, ws)  # the task may have made a `Client` of its own
        return [submitter]

    def _hold(self, parent: Key, keys: set[Key]) -> None:
        children = filter(None, map(self._scheduler.tasks.get, keys - self._held[parent]))
        if new := [ts.key for ts in children if _may_have_progress(ts)]:
            self._held[parent].update(new)
            self._holds.update(new)
            self._scheduler.client_desires_keys(new, HOLDER)

    def _let_go(self, parent: Key, keys: set[Key]) -> None:
        keys = self._held[parent] & keys
        self._held[parent] -= keys
        self._holds.subtract(keys)
        if unheld := [key for key in keys if not self._holds[key]]:
            for key in unheld:
                del self._holds[key]
            self._scheduler.client_releases_keys(unheld, HOLDER)

    def _is_unfinished(self, key: Key) -> bool:
        ts = self._scheduler.tasks.get(key)
        return ts is not None and ts.state in UNFINISHED

    def _has_begun(self, ts: TaskState) -> bool:
        assignment = self._assignments.by_key.get(ts.key)
        return assignment is not None and assignment.started_at is not None


def _may_have_progress(ts: TaskState) -> bool:
    """One that no worker has seen is cheaper to submit again: it may never be asked for."""
    return ts.state not in UNFINISHED or ts.run_id is not None or bool(ts.dependencies)
