"""The last state that each unfinished task has saved."""

from __future__ import annotations

import math
from typing import Any

from distributed.protocol import Serialized
from distributed.scheduler import TaskState, WorkerState

from elastic_mpi.config.units import format_size
from elastic_mpi.engine.packing import pack_value, sealed_value, size_of
from elastic_mpi.engine.scheduler.results.keeper import Keeper
from elastic_mpi.engine.scheduler.results.space import SpaceReservations
from elastic_mpi.engine.scheduler.resume.origins import Origin
from elastic_mpi.engine.scheduler.resume.retention import Retention
from elastic_mpi.store.journal.pool_log import PoolLog
from elastic_mpi.store.results.copies import Copy, CopyStore


class Checkpoints:
    def __init__(
        self,
        store: CopyStore,
        resume: Retention,
        keeper: Keeper,
        grants: SpaceReservations,
        log: PoolLog,
    ) -> None:
        self._store, self._resume, self._keeper = store, resume, keeper
        self._grants, self._log = grants, log
        self.saved: dict[TaskState, Copy] = {}
        self._origins: dict[TaskState, Origin | None] = {}

    def exists_for(self, ts: TaskState) -> bool:
        return bool(self.saved) and self._last(ts) is not None

    def continued(self, ts: TaskState, origin: Origin | None) -> Origin | None:
        """What goes on from a checkpoint is also made from all that the checkpoint was."""
        if ts not in self._origins:
            return origin
        saved = self._origins[ts]
        return saved and self._resume.origins.with_more(origin, saved.basis)

    def inherit(self, ts: TaskState, copy: Copy, origin: Origin | None) -> None:
        """An earlier run has left it."""
        if not self.exists_for(ts):
            self._resume.take(copy, ts)
            self.saved[ts], self._origins[ts] = copy, origin

    def reserve(self, ts: TaskState, ws: WorkerState, size: int) -> dict[str, Any] | None:
        """Without a name in the answer, there is no disk and the worker is to send the state."""
        if not self._make_room(ts, size):
            return None
        return self._grants.give(ts, ws, size) or {}

    def put(
        self, ts: TaskState, origin: Origin | None, state: Serialized | None, file: str | None
    ) -> bool:
        """With a `state`, `file` is one that the worker could not write. Returns if it is saved."""
        label, last = self._resume.origins.label("checkpoint", ts, origin), self._last(ts)
        if state is not None:
            self._grants.withdraw(ts, file or "")
            if not self._make_room(ts, size := size_of(frames := pack_value(state))):
                return False
            copy = self._store.add(label, frames, size, pinned=True, replaces=last)
        elif space := self._grants.take(ts, file or ""):
            copy = self._store.add_file(label, space, replaces=last)
        else:
            return False
        self.saved[ts], self._origins[ts] = copy, origin
        self._keeper.headroom = max(self._keeper.headroom, copy.whole_size)
        return True

    async def flush(self) -> None:
        await self._store.flush()

    def file_of(self, ts: TaskState) -> tuple[str, int, str] | None:
        """Its path, its size and the key in its label, if a worker wrote it."""
        if (copy := self._last(ts)) is None or copy.space is None:
            return None
        return str(self._store.path_of(copy.space)), copy.space.size, copy.label.key

    async def get(self, ts: TaskState) -> Serialized | None:
        """It waits for a stalled disk: a task that began afresh would replace what it has saved."""
        if (copy := self._last(ts)) is None:
            return None
        frames = (await self._store.read([copy], math.inf)).get(copy)
        return None if frames is None else sealed_value(frames)

    def delete(self, ts: TaskState) -> None:
        if copy := self._give_up(ts):
            self._store.drop(copy)

    def forget(self, ts: TaskState, *, client_died: bool) -> None:
        if copy := self._give_up(ts):
            self._resume.release(ts, copy, client_died=client_died)

    def _give_up(self, ts: TaskState) -> Copy | None:
        if ts not in self.saved:
            return None
        copy = self._last(ts)
        del self.saved[ts], self._origins[ts]
        if not self.saved:
            self._keeper.headroom = 0
        return copy

    def _last(self, ts: TaskState) -> Copy | None:
        copy = self.saved.get(ts)
        return copy if copy in self._store.copies else None

    def _make_room(self, ts: TaskState, size: int) -> bool:
        self._keeper.make_room(size)
        if size > self._store.free:
            self._log.warn(
                "checkpoint",
                f"A checkpoint of {ts.key!r} ({format_size(size)}) is not saved: it does not fit "
                f"in --keep-limit ({format_size(self._store.limit)}). The task's last one stays. "
                "Raise the limit, to twice the size of all checkpoints together.",
            )
        return size <= self._store.free
