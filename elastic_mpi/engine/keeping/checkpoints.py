"""The last state that each unfinished task has saved."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from distributed.protocol import Serialized
from distributed.scheduler import TaskState

from elastic_mpi.engine.keeping.resume import Resume
from elastic_mpi.engine.packing import pack_value, sealed_value, size_of
from elastic_mpi.store.copies import Copy, CopyStore


class Checkpoints:
    def __init__(self, store: CopyStore, resume: Resume) -> None:
        self._store, self._resume = store, resume
        self._saved: dict[TaskState, Copy] = {}

    def exists_for(self, ts: TaskState, fingerprint: str | None) -> bool:
        if self._saved and ts in self._saved:
            return True
        if copy := self._resume.take("checkpoint", ts, fingerprint):
            self._saved[ts] = copy
        return copy is not None

    def put(
        self,
        ts: TaskState,
        fingerprint: str | None,
        state: Serialized,
        sources: Mapping[str, Sequence[str]],
    ) -> None:
        frames = pack_value(state)
        self._resume.loaded(sources)
        if previous := self._saved.get(ts):
            self._store.drop(previous)
        label = self._resume.label("checkpoint", ts, fingerprint)
        self._saved[ts] = self._store.add(label, frames, size_of(frames), pinned=True)

    async def get(self, ts: TaskState) -> Serialized | None:
        if (copy := self._saved.get(ts)) is None:
            return None
        frames = (await self._store.read([copy])).get(copy)
        return None if frames is None else sealed_value(frames)

    def forget(self, ts: TaskState, *, for_later: bool = False) -> None:
        if self._saved and (copy := self._saved.pop(ts, None)):
            self._resume.release(copy, for_later=for_later)
