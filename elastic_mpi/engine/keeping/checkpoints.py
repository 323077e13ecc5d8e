"""The last state that each unfinished task has saved."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

from distributed.protocol import Serialized
from distributed.scheduler import TaskState, WorkerState

from elastic_mpi.config.units import format_size
from elastic_mpi.engine.keeping.grants import Grants
from elastic_mpi.engine.keeping.keeper import Keeper
from elastic_mpi.engine.keeping.resume import Resume
from elastic_mpi.engine.packing import pack_value, sealed_value, size_of
from elastic_mpi.store.copies import Copy, CopyStore
from elastic_mpi.store.pool_log import PoolLog


class Checkpoints:
    def __init__(
        self, store: CopyStore, resume: Resume, keeper: Keeper, grants: Grants, log: PoolLog
    ) -> None:
        self._store, self._resume, self._keeper = store, resume, keeper
        self._grants, self._log = grants, log
        self._saved: dict[TaskState, Copy] = {}

    def exists_for(self, ts: TaskState, fingerprint: str | None) -> bool:
        if self._saved and self._last(ts):
            return True
        if copy := self._resume.take("checkpoint", ts, fingerprint):
            self._saved[ts] = copy
        return copy is not None

    def reserve(self, ts: TaskState, ws: WorkerState, size: int) -> dict[str, Any] | None:
        """Without a name in the answer, there is no disk and the worker is to send the state."""
        if not self._make_room(ts, size):
            return None
        return self._grants.give(ts, ws, size) or {}

    def put(
        self,
        ts: TaskState,
        fingerprint: str | None,
        state: Serialized | None,
        file: str | None,
        sources: Mapping[str, Sequence[str]],
    ) -> bool:
        """With a `state`, `file` is one that the worker could not write. Returns if it is saved."""
        self._resume.loaded(sources)
        label, last = self._resume.label("checkpoint", ts, fingerprint), self._last(ts)
        if state is not None:
            self._grants.withdraw(ts, file or "")
            if not self._make_room(ts, size := size_of(frames := pack_value(state))):
                return False
            copy = self._store.add(label, frames, size, pinned=True, replaces=last)
        elif space := self._grants.take(ts, file or ""):
            copy = self._store.add_file(label, space, replaces=last)
        else:
            return False
        self._saved[ts] = copy
        self._keeper.headroom = max(self._keeper.headroom, copy.whole_size)
        return True

    def file_of(self, ts: TaskState) -> tuple[str, int] | None:
        """Its path and size, if a worker wrote it."""
        space = copy.space if (copy := self._last(ts)) else None
        return (str(self._store.path_of(space)), space.size) if space else None

    async def get(self, ts: TaskState) -> Serialized | None:
        """It waits for a stalled disk: a task that began afresh would replace what it has saved."""
        if (copy := self._last(ts)) is None:
            return None
        frames = (await self._store.read([copy], math.inf)).get(copy)
        return None if frames is None else sealed_value(frames)

    def forget(self, ts: TaskState, *, for_later: bool = False) -> None:
        if ts in self._saved:
            if copy := self._last(ts):
                self._resume.release(copy, for_later=for_later)
            del self._saved[ts]
            if not self._saved:
                self._keeper.headroom = 0

    def _last(self, ts: TaskState) -> Copy | None:
        copy = self._saved.get(ts)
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
