"""Keeps the last state that each task has saved, until the task succeeds or is forgotten."""

from __future__ import annotations

import math

from distributed.protocol import Serialized

from elastic_mpi.config.units import format_size
from elastic_mpi.core.resume.origins import Origin
from elastic_mpi.engine.packing import as_one_frame, pack_value, size_of
from elastic_mpi.engine.scheduler.results.room import Room
from elastic_mpi.engine.scheduler.results.space import SpaceReservations
from elastic_mpi.engine.scheduler.resume import Resume
from elastic_mpi.engine.scheduler.state.pool import PoolState
from elastic_mpi.engine.scheduler.state.records import Assignment, TaskRecord
from elastic_mpi.engine.wire import CheckpointReply
from elastic_mpi.store.results.copies import Copy

_PLAIN = "plain"  # Without this detail in its label, a checkpoint's value is a pickle of the state.
_FIX_THE_DISK = "Free some space, or give --state-dir a folder on another disk."


class Checkpoints:
    def __init__(
        self, state: PoolState, resume: Resume, room: Room, space: SpaceReservations
    ) -> None:
        self._store = state.store
        self._resume = resume
        self._room = room
        self._space = space
        state.events.task_forgotten.subscribe(self._on_task_forgotten)

    def exists_for(self, task: TaskRecord) -> bool:
        return self._last(task) is not None

    def set(self, task: TaskRecord, copy: Copy, origin: Origin | None) -> None:
        task.checkpoint = copy
        task.checkpoint_origin = origin
        self._room.keep_for(task, copy.whole_size)

    def reserve(self, assignment: Assignment, size: int) -> CheckpointReply:
        """Give a worker room for a checkpoint. If there is no disk, it is to send the state."""
        if not self._room.make_for_checkpoint(size):
            return self._no_room(assignment.task, size)
        grant = self._space.give(assignment.task, assignment.worker, size, for_checkpoint=True)
        return {"grant": grant} if grant else {}

    def on_disk_full(self, task: TaskRecord, file: str) -> CheckpointReply:
        self._space.withdraw(task, file)
        self._store.met_full_disk()
        return {"refused": f"the disk of the state folder is full. {_FIX_THE_DISK}"}

    def put(
        self, task: TaskRecord, origin: Origin | None, value: Serialized | None, file: str
    ) -> CheckpointReply:
        """Take a checkpoint as a file or a value.

        If both are given, the file is one that the worker could not write.
        """
        label = self._resume.origins.label("checkpoint", task, origin)
        label = self._resume.retention.sign(task, label)
        label.meta[_PLAIN] = True
        last = self._last(task)
        if value is not None:
            self._space.withdraw(task, file)
            frames = pack_value(value)
            if not self._room.make_for_checkpoint(size_of(frames)):
                return self._no_room(task, size_of(frames))
            copy = self._store.add(label, frames, size_of(frames), pinned=True, replaces=last)
        elif space := self._space.take(task, file):
            copy = self._store.add_file(label, space, replaces=last)
        else:
            return {"refused": "the coordinator has changed while it was written."}
        self.set(task, copy, origin)
        return {}

    async def wait_until_safe(self, task: TaskRecord) -> CheckpointReply:
        """Wait for a task's last checkpoint to be on the disk, if there is one, however slow."""
        copy = task.checkpoint
        error = await self._store.sync()
        is_unwritten = copy is not None and copy is task.checkpoint and copy.entry is None
        if self._store.has_disk and (error or is_unwritten):
            cause = error.strerror or error if error else "it cannot be written"
            return {"refused": f"the state folder fails ({cause}). {_FIX_THE_DISK}"}
        return {}

    async def get(self, task: TaskRecord, *, as_file: bool) -> CheckpointReply:
        """Read a checkpoint, however slow the disk. A task that began afresh would replace it."""
        copy = self._last(task)
        if copy is None:
            return {}
        is_plain = _PLAIN in copy.label.meta
        if as_file and is_plain and (file := self._store.file_of(copy)):
            return {"file": file}
        frames = (await self._store.read([copy], math.inf)).get(copy)
        return {} if frames is None else {"state": as_one_frame(frames), "is_plain": is_plain}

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
        self._room.stop_keeping_for(task)
        return copy

    def _last(self, task: TaskRecord) -> Copy | None:
        return task.checkpoint if task.checkpoint in self._store.copies else None

    def _no_room(self, task: TaskRecord, size: int) -> CheckpointReply:
        last = self._last(task)
        given = self._store.limit.given
        return {
            "refused": f"its {format_size(size)} do not fit in {self._room.in_words()}. Allow "
            "twice the size of all checkpoints together, with 'elastic-mpi keep-limit'.",
            "for_good": given is not None and size + (last.whole_size if last else 0) > given,
        }
