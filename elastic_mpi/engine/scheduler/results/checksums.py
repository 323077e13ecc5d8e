"""Shows whether a result that is computed again has the value that its users have had."""

from __future__ import annotations

from collections.abc import Iterable, Set

from elastic_mpi.engine.scheduler.results.keeper import Keeper
from elastic_mpi.engine.scheduler.resume import Resume
from elastic_mpi.engine.scheduler.resume.origins import CHECKSUM
from elastic_mpi.engine.scheduler.state.pool import PoolState
from elastic_mpi.engine.scheduler.state.records import TaskRecord
from elastic_mpi.store.results.copies import Copy


class Checksums:
    """A checksum is stored in the label of its result's copy, or else in a copy of its own."""

    def __init__(self, state: PoolState, resume: Resume, keeper: Keeper) -> None:
        self._state = state
        self._store = state.store
        self._resume = resume
        self._ledger = keeper.ledger
        self._room = keeper.room
        self._with_own_copy: set[TaskRecord] = set()
        self._varying: set[str] = set()  # Tasks of these names have been seen to differ.
        state.events.task_forgotten.subscribe(self._release_copy)

    def varies(self, task: TaskRecord) -> bool:
        return bool(self._varying) and task.ts.prefix.name in self._varying

    def differs(self, task: TaskRecord, checksum: int | None) -> bool:
        """Compare a new value with the one that was lost while it was in use, if there is one."""
        is_same_use = self._ledger.is_repeat(task) or task.checksum_copy
        if not is_same_use:
            task.was_fetched = False
        elif None not in (checksum, task.checksum) and checksum != task.checksum:
            task.has_varied = True
            self._varying.add(task.ts.prefix.name)
            return True
        return False

    def set(self, task: TaskRecord, checksum: int | None, stored_in: Copy | None = None) -> None:
        if task.checksum_copy:
            self._store.drop(self._take_copy(task))
        task.checksum = checksum
        if stored_in:
            self._give_copy(task, stored_in)

    def store(self, task: TaskRecord) -> None:
        """Write a checksum for a successor, before anything that is computed from its result."""
        if task.checksum is not None and not task.checksum_copy and self._needs_own_copy(task):
            label = self._resume.origins.label(CHECKSUM, task, task.origin)
            label = self._resume.retention.sign(task, label)
            self._give_copy(task, self._store.add(label, (), 0, pinned=True))
            if task.ts.dependents:
                self._store.write_soon()

    def before_use(self, inputs: Iterable[TaskRecord]) -> None:
        """Hasten the write of checksums whose results had no user when they were stored."""
        if any(each.checksum_copy and not each.checksum_copy.entry for each in inputs):
            self._store.write_soon()

    def mark_fetched(self, results: Iterable[TaskRecord]) -> None:
        """Note that these results, and so all that they come from, cannot be taken back."""
        for task in self.unfetched_sources(results):
            task.was_fetched = True

    def unfetched_sources(self, results: Iterable[TaskRecord]) -> Set[TaskRecord]:
        """Return those of these results, and of all that they come from, that no client has had."""
        found = set()
        stack = list(results)
        while stack:
            task = stack.pop()
            if not task.was_fetched and task not in found:
                found.add(task)
                stack += self._state.tasks.of(task.ts.dependencies)
        return found

    def tick(self) -> None:
        for task in list(self._with_own_copy):
            is_needed = self._ledger.is_needed(task) or self.is_behind_a_checkpoint(task)
            if task.ts.state in ("released", "erred") and not is_needed:
                self._release_copy(task)
            elif not self._needs_own_copy(task):
                self._store.drop(self._take_copy(task))

    def _needs_own_copy(self, task: TaskRecord) -> bool:
        # If results are reused, the copies of a result's users may outlast its own.
        is_outlasted = self._state.settings.reuses and len(task.ts.dependents) > 1
        return not task.copy or is_outlasted or self.is_behind_a_checkpoint(task)

    def is_behind_a_checkpoint(self, task: TaskRecord) -> bool:
        """Return whether a user has a checkpoint, which is valid only for the same value."""
        users = task.ts.dependents if self._room.has_checkpoints else ()
        return any(self._state.tasks[dts].checkpoint for dts in users)

    def _release_copy(self, task: TaskRecord) -> None:
        if task.checksum_copy:
            self._resume.retention.release(task, self._take_copy(task))

    def _give_copy(self, task: TaskRecord, copy: Copy) -> None:
        task.checksum_copy = copy
        self._with_own_copy.add(task)

    def _take_copy(self, task: TaskRecord) -> Copy:
        copy = task.checksum_copy
        assert copy is not None
        task.checksum_copy = None
        self._with_own_copy.remove(task)
        return copy
