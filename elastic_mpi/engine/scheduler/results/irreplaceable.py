"""Holds on to what cannot be computed again, for as long as the pool may have to go back to it.

That is scattered data. Once it is released Dask forgets it, and then each result that came from
it as that is released in turn. Whatever needs one of them again is cancelled.
"""

from __future__ import annotations

from collections.abc import Iterable

from dask.typing import Key

from elastic_mpi.engine.scheduler.results.adoption import Adoption, FindCopy
from elastic_mpi.engine.scheduler.results.keeper import Keeper
from elastic_mpi.engine.scheduler.results.tracker import ResultTracker
from elastic_mpi.engine.scheduler.state.pool import PoolState
from elastic_mpi.engine.scheduler.state.records import TaskRecord


class Irreplaceable:
    def __init__(
        self, state: PoolState, keeper: Keeper, tracker: ResultTracker, adoption: Adoption
    ) -> None:
        self._state = state
        self._keeper = keeper
        self._tracker = tracker
        self._adoption = adoption
        self._postponed: set[TaskRecord] = set()
        state.events.task_forgotten.subscribe(self._postponed.discard)

    def postpone_forgetting(self, task: TaskRecord) -> bool:
        """Keep Dask from forgetting a task that an unkept result relies on. Return whether so."""
        ts = task.ts
        if not (task.copy and ts.dependents) or ts.who_wants or ts.waiters:
            return False
        self._postponed.add(task)
        return True

    def forget_now(self, keys: Iterable[Key]) -> None:
        """Forget these keys before they get a new meaning, as stock Dask would have by now."""
        if self._postponed:
            self._forget(self._postponed.intersection(self._state.tasks.find(keys)))

    def restore_inputs_of(
        self, barrier: TaskRecord, find_copy: FindCopy | None = None
    ) -> list[Key]:
        """Put the irreplaceable inputs of a shuffle in memory, and return their keys.

        `find_copy` finds a copy that the last coordinator has left.
        """
        self.tick()
        found = []
        seen = {barrier.ts}
        stack = [barrier.ts]
        while stack:
            ts = stack.pop()
            if ts.run_spec and not ts.has_lost_dependencies:
                stack += ts.dependencies - seen
                seen |= ts.dependencies
                continue
            if ts.state == "released":
                self._restore(self._state.tasks[ts], find_copy)
            if ts.state == "memory":
                found.append(ts.key)
        return found

    def tick(self) -> None:
        self._forget([task for task in self._postponed if not task.copy])

    def _restore(self, task: TaskRecord, find_copy: FindCopy | None) -> None:
        if not task.copy and find_copy and (copy := find_copy(task)):
            self._adoption.adopt(task, copy)
        if task.copy:
            self._keeper.restore(task)

    def _forget(self, tasks: Iterable[TaskRecord]) -> None:
        for task in tasks:
            self._postponed.discard(task)
            if task.ts.state == "released":
                self._tracker.forget(task)
                self._state.scheduler.transitions({task.key: "forgotten"}, "copy-gone")
