"""Owns the copies of results, as opaque bytes or files, and stands in for a lost worker.

The keeper is not among the scheduler's workers, so users and shuffles never see it. It appears
as a result's holder only while no worker holds that result, under the scheduler's own address.
"""

from __future__ import annotations

import functools
import time
from collections.abc import Iterable, Sequence

from distributed.core import Status
from distributed.scheduler import SchedulerState, WorkerState

from elastic_mpi.core.results.ledger import Ledger
from elastic_mpi.engine.packing import size_of
from elastic_mpi.engine.scheduler.results.room import Room
from elastic_mpi.engine.scheduler.resume import Resume
from elastic_mpi.engine.scheduler.state.describe import describe_call
from elastic_mpi.engine.scheduler.state.pool import PoolState
from elastic_mpi.engine.scheduler.state.records import TaskRecord
from elastic_mpi.store.results.copies import Copy, Space
from elastic_mpi.store.results.records import Frame, Label


class Keeper:
    def __init__(self, state: PoolState, resume: Resume) -> None:
        self._scheduler = state.scheduler
        self._store = state.store
        self._resume = resume
        self.enabled = state.settings.keep
        self.ledger = Ledger[TaskRecord]()
        self._owners: dict[Copy, TaskRecord] = {}
        self.room = Room(state, self.ledger)

    @functools.cached_property
    def stand_in(self) -> WorkerState:
        stand_in = WorkerState(
            address=self._scheduler.address,
            status=Status.paused,
            pid=0,
            name="keeper",
            nthreads=1,
            memory_limit=0,
            local_directory="",
            nanny=None,
            server_id="keeper",
            scheduler=self._scheduler,
        )
        stand_in.metrics["memory"] = 0  # The dashboard shows this for each holder of a task.
        return stand_in

    @property
    def count(self) -> int:
        return len(self._owners)

    def owner_of(self, copy: Copy) -> TaskRecord | None:
        return self._owners.get(copy)

    # Copies come and go

    def has_room_for(self, task: TaskRecord, frames: Sequence[Frame]) -> bool:
        size = size_of(frames)
        return not self._store.is_behind and self.room.make_for_result(task, size)

    def keep(self, task: TaskRecord, frames: Sequence[Frame]) -> None:
        label = self._label(task)
        self.own(task, self._store.add(label, frames, size_of(frames), pinned=not task.ts.run_spec))

    def keep_file(self, task: TaskRecord, space: Space) -> None:
        self.own(task, self._store.add_file(self._label(task), space))

    def _label(self, task: TaskRecord) -> Label:
        """Label a result, with what `elastic-mpi results` shows of it. Scattered data has no call.

        The call is described now, so that a copy never holds its task's arguments alive.
        """
        label = self._resume.origins.label_result(task)
        if task.ts.run_spec:
            label.meta["call"] = describe_call(task.ts.run_spec)
            label.meta["at"] = task.finished_at or time.time()
            label.meta["took"] = task.took
        return self._resume.retention.sign(task, label)

    def own(self, task: TaskRecord, copy: Copy) -> None:
        task.copy = copy
        self._owners[copy] = task
        self.room.on_copy_kept(copy)
        self.release(self.ledger.copied(task))

    def release(self, tasks: Iterable[TaskRecord]) -> None:
        """Let go of copies that are not needed any more, but may be of use to a later run."""
        for task in tasks:
            self._resume.retention.release(task, self._take_copy(task))

    def delete(self, tasks: Iterable[TaskRecord]) -> None:
        """Delete copies that are not to be trusted."""
        for task in tasks:
            self._store.drop(self._take_copy(task))

    def on_copy_lost(self, task: TaskRecord) -> None:
        self._take_copy(task)
        self.ledger.copy_lost(task)

    def _take_copy(self, task: TaskRecord) -> Copy:
        copy = task.copy
        assert copy is not None
        task.copy = None
        del self._owners[copy]
        return copy

    # Standing in

    def stands_in_for(self, task: TaskRecord) -> bool:
        return task.ts in self.stand_in.has_what

    def step_in(self, task: TaskRecord) -> None:
        """Become a holder of a result that has a copy."""
        self.ledger.restored(task)
        SchedulerState.add_replica(self._scheduler, task.ts, self.stand_in)

    def step_back(self, task: TaskRecord) -> None:
        if self.stands_in_for(task):
            SchedulerState.remove_replica(self._scheduler, task.ts, self.stand_in)

    def restore(self, task: TaskRecord) -> None:
        """Put a released result back in Dask's memory, from its copy."""
        task.ts.state = "memory"
        self.step_in(task)
