"""Keeps the last state that each unfinished task has saved."""

from __future__ import annotations

import math
from typing import Any

from distributed.protocol import Serialized

from elastic_mpi.config.units import format_size
from elastic_mpi.core.resume.origins import Origin
from elastic_mpi.engine.packing import pack_value, sealed_value, size_of
from elastic_mpi.engine.scheduler.results.keeper import Keeper
from elastic_mpi.engine.scheduler.results.space import SpaceReservations
from elastic_mpi.engine.scheduler.resume import Resume
from elastic_mpi.engine.scheduler.state.pool import PoolState
from elastic_mpi.engine.scheduler.state.records import Assignment, TaskRecord
from elastic_mpi.store.results.copies import Copy

NO_ROOM = "checkpoint"  # This is the topic of a warning.


class Checkpoints:
    def __init__(
        self, state: PoolState, resume: Resume, keeper: Keeper, space: SpaceReservations
    ) -> None:
        self._store = state.store
        self._log = state.log
        self._resume = resume
        self._keeper = keeper
        self._space = space
        self._smallest_refused = math.inf
        state.events.task_forgotten.subscribe(self._on_task_forgotten)

    def exists_for(self, task: TaskRecord) -> bool:
        return self._last(task) is not None

    def set(self, task: TaskRecord, copy: Copy, origin: Origin | None) -> None:
        task.checkpoint = copy
        task.checkpoint_origin = origin
        self._keeper.keep_room_for(task, copy.whole_size)

    def reserve(self, assignment: Assignment, size: int) -> dict[str, Any] | None:
        """Give a worker room for a checkpoint.

        An empty answer means that there is no disk, and that the worker is to send the state.
        """
        if not self._make_room(assignment.task, size):
            return None
        return self._space.give(assignment.task, assignment.worker, size) or {}

    def put(
        self, task: TaskRecord, origin: Origin | None, value: Serialized | None, file: str | None
    ) -> bool:
        """Take a checkpoint as a file or a value, and return whether it is saved.

        If both are given, the file is one that the worker could not write.
        """
        label = self._resume.origins.label("checkpoint", task, origin)
        last = self._last(task)
        if value is not None:
            self._space.withdraw(task, file or "")
            frames = pack_value(value)
            if not self._make_room(task, size_of(frames)):
                return False
            copy = self._store.add(label, frames, size_of(frames), pinned=True, replaces=last)
        elif space := self._space.take(task, file or ""):
            copy = self._store.add_file(label, space, replaces=last)
        else:
            return False
        self.set(task, copy, origin)
        return True

    def file_of(self, task: TaskRecord) -> tuple[str, int, str] | None:
        """Return the path, size and labelled key of a checkpoint that a worker has written."""
        copy = self._last(task)
        if copy is None or copy.space is None:
            return None
        return str(self._store.path_of(copy.space)), copy.space.size, copy.label.key

    async def read(self, task: TaskRecord) -> Serialized | None:
        """Read a checkpoint, however slow the disk. A task that began afresh would replace it."""
        copy = self._last(task)
        if copy is None:
            return None
        frames = (await self._store.read([copy], math.inf)).get(copy)
        return None if frames is None else sealed_value(frames)

    def delete(self, task: TaskRecord) -> None:
        if copy := self._take_from(task):
            self._store.drop(copy)

    def _on_task_forgotten(self, task: TaskRecord) -> None:
        if copy := self._take_from(task):
            self._resume.retention.release(task, copy)

    def _take_from(self, task: TaskRecord) -> Copy | None:
        if task.checkpoint is None:
            return None
        copy = self._last(task)
        task.checkpoint = task.checkpoint_origin = None
        self._keeper.stop_keeping_room_for(task)
        return copy

    def _last(self, task: TaskRecord) -> Copy | None:
        return task.checkpoint if task.checkpoint in self._store.copies else None

    def _make_room(self, task: TaskRecord, size: int) -> bool:
        self._keeper.make_room(size)
        fits = size <= self._store.free
        if not fits:
            self._smallest_refused = min(self._smallest_refused, size)
            self._log.warn(
                NO_ROOM,
                f"A checkpoint of {task.key!r} ({format_size(size)}) is not saved: it does not fit "
                f"in --keep-limit ({format_size(self._store.limit)}). The task's last one stays. "
                "Raise the limit, to twice the size of all checkpoints together.",
            )
        elif 2 * self._smallest_refused <= self._store.free:
            self._smallest_refused = math.inf
            self._log.cleared(NO_ROOM)
        return fits
