"""The last state that each unfinished task has saved."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from dask.typing import Key
from distributed.protocol import Serialized
from distributed.scheduler import TaskState

from elastic_mpi.engine.parcel import pack_value, sealed_value, size_of
from elastic_mpi.engine.runs import Run
from elastic_mpi.store.vault import Copy, Vault

if TYPE_CHECKING:
    from elastic_mpi.engine.scheduler import PoolScheduler


class Checkpoints:
    def __init__(self, scheduler: PoolScheduler, vault: Vault) -> None:
        self._scheduler, self._vault = scheduler, vault
        self._saved: dict[TaskState, Copy] = {}

    def exists_for(self, run: Run) -> bool:
        if self._saved and run.ts in self._saved:
            return True
        if copy := self._scheduler.resume.claim("checkpoint", run.ts, run.fingerprint):
            self._saved[run.ts] = copy
        return copy is not None

    def put(
        self, key: Key, run_id: int, state: Serialized, sources: Mapping[str, Sequence[str]]
    ) -> None:
        run = self._scheduler.runs.by_key.get(key)
        if run is None or run.id != run_id:
            return  # from an attempt that was given up
        resume, frames = self._scheduler.resume, pack_value(state)
        resume.loaded(sources)
        if previous := self._saved.get(run.ts):
            self._vault.drop(previous)
        label = resume.label("checkpoint", run.ts, run.fingerprint)
        self._saved[run.ts] = self._vault.add(label, frames, size_of(frames), pinned=True)

    async def get(self, key: Key) -> Serialized | None:
        ts = self._scheduler.tasks.get(key)
        if ts is None or (copy := self._saved.get(ts)) is None:
            return None
        frames = (await self._vault.read([copy])).get(copy)
        return None if frames is None else sealed_value(frames)

    def forget(self, ts: TaskState) -> None:
        if self._saved and (copy := self._saved.pop(ts, None)):
            self._scheduler.resume.release(copy)
