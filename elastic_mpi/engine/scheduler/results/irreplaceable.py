"""Holds on to what cannot be computed again, for as long as the pool may have to go back to it.

That is scattered data. Once it is released Dask forgets it, and then each result that came from
it as that is released in turn. Whatever needs one of them again is cancelled.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable

from dask.typing import Key
from distributed import Scheduler
from distributed.scheduler import TaskState

from elastic_mpi.engine.scheduler.results.tracker import ResultTracker
from elastic_mpi.store.results.copies import Copy


class Irreplaceable:
    def __init__(self, scheduler: Scheduler, results: ResultTracker) -> None:
        self._scheduler, self._results = scheduler, results
        self._postponed: set[TaskState] = set()
        self._holders: dict[TaskState, str] = {}  # for each barrier, a client in name only

    def postpones_forgetting(self, ts: TaskState) -> bool:
        """A released task has a copy only while an unkept result leans on it."""
        if not (self._results.has_copy(ts) and ts.dependents) or ts.who_wants or ts.waiters:
            return False
        self._postponed.add(ts)
        return True

    def make_way(self, keys: Iterable[Key]) -> None:
        """These keys get a new meaning. Stock Dask would have forgotten the old one by now."""
        if self._postponed:
            self._forget(self._postponed.intersection(map(self._scheduler.tasks.get, keys)))

    def hold_for(
        self, barrier: TaskState, left_for: Callable[[TaskState], Copy | None] = lambda _: None
    ) -> None:
        """Its shuffle may have to start again as P2P, even if no worker is ever lost.

        `left_for` finds a copy that the last coordinator has left.
        """
        self._forget_those_without_copies()
        found, seen, stack = [], {barrier}, [barrier]
        while stack:
            ts = stack.pop()
            if ts.run_spec and not ts.has_lost_dependencies:
                stack += ts.dependencies - seen
                seen |= ts.dependencies
                continue
            if ts.state == "released" and not self._results.has_copy(ts) and (copy := left_for(ts)):
                self._results.keep_released(ts, copy)
            if ts.state == "released" and self._results.has_copy(ts):
                self._results.restore(ts)
            if ts.state == "memory":
                found.append(ts.key)
        if found:
            self._holders[barrier] = f"inputs-of-{barrier.key}"
            self._scheduler.client_desires_keys(found, self._holders[barrier])

    def tick(self, unfinished_barriers: Collection[TaskState]) -> None:
        scheduler = self._scheduler
        for barrier in self._holders.keys() - unfinished_barriers:
            if cs := scheduler.clients.get(self._holders.pop(barrier)):
                scheduler.client_releases_keys([ts.key for ts in cs.wants_what], cs.client_key)
                del scheduler.clients[cs.client_key]
        self._forget_those_without_copies()

    def _forget_those_without_copies(self) -> None:
        self._forget([ts for ts in self._postponed if not self._results.has_copy(ts)])

    def _forget(self, tasks: Iterable[TaskState]) -> None:
        for ts in tasks:
            self._postponed.remove(ts)
            if ts.state == "released":
                self._results.forget(ts)
                self._scheduler.transitions({ts.key: "forgotten"}, "copy-gone")
