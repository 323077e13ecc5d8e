"""Gives the keeper's copies to workers and clients."""

from __future__ import annotations

import asyncio
import math
from collections.abc import Collection, Iterable, Sequence
from typing import Any

from dask.typing import Key
from distributed.comm import Comm
from distributed.core import Status

from elastic_mpi.core.results.cost import timeout_for
from elastic_mpi.engine.packing import as_one_frame, sealed_value
from elastic_mpi.engine.scheduler.results.keeper import Keeper
from elastic_mpi.engine.scheduler.state.pool import PoolState
from elastic_mpi.engine.scheduler.state.records import TaskRecord
from elastic_mpi.store.results.copies import Copy
from elastic_mpi.store.results.records import Frame

READS_AT_ONCE = 8
WORKER_IS_QUICKER = (
    0.25  # After so many seconds without an answer from the disk, a worker is asked.
)
RECOMPUTE_AFTER = 6  # A read is given up after so many times the timeout for a copy of its size.


class Reads:
    def __init__(self, state: PoolState, keeper: Keeper) -> None:
        self._state = state
        self._store = state.store
        self._keeper = keeper
        self._slots = asyncio.Semaphore(READS_AT_ONCE)

    async def for_client(self, keys: Iterable[Key]) -> dict[Key, Sequence[Frame]]:
        """Read what no worker has, and small results too, as a task may hold its worker's GIL."""
        copies = self._copies(keys)
        sole = {task.key for task in copies if self._keeper.stands_in_for(task)}
        small = {
            task.key: copy
            for task, copy in copies.items()
            if task.key not in sole and copy.whole_size < 2**20
        }
        frames = await self._store.read(list(small.values()), WORKER_IS_QUICKER)
        found = {key: frames[copy] for key, copy in small.items() if copy in frames}
        return found | await self._read(sole)

    async def serve_stock_worker(self, comm: Comm, keys: Collection[Key], **_: object) -> Any:
        """Answer a request for inputs as a worker would."""
        if self._slots.locked():
            return {"status": "busy"}
        async with self._slots:
            data = {key: sealed_value(frames) for key, frames in (await self._read(keys)).items()}
            await comm.write({"status": "OK", "data": data})
        await comm.read()
        return Status.dont_reply

    async def serve_own_worker(self, comm: Comm, keys: Collection[Key], as_files: bool) -> Any:
        """Answer a worker that reads files itself, and unpickles each copy by itself."""
        copies = self._copies(keys if as_files else ())
        files = {t.key: file for t, copy in copies.items() if (file := self._store.file_of(copy))}
        async with self._slots:
            read = await self._read(key for key in keys if key not in files)
            frames = {key: as_one_frame(each) for key, each in read.items()}
            await comm.write({"files": files, "frames": frames})
        return Status.dont_reply

    def on_unusable(self, key: Key, why: str) -> None:
        for copy in self._copies([key]).values():
            text = f"The kept copy of {key!r} cannot be loaded ({why}), so it is not used."
            self._state.log.warn("unusable", text)
            self._store.lose(copy)

    def _copies(self, keys: Iterable[Key]) -> dict[TaskRecord, Copy]:
        tasks = self._state.tasks.find(keys)
        return {task: task.copy for task in tasks if task.copy and task.ts.state == "memory"}

    async def _read(self, keys: Iterable[Key]) -> dict[Key, Sequence[Frame]]:
        """Read copies. What the disk does not give in time is computed again, if it can be."""
        copies = self._copies(keys)
        timeout = RECOMPUTE_AFTER * timeout_for(sum(copy.whole_size for copy in copies.values()))
        if not all(task.ts.run_spec for task in copies):
            timeout = math.inf
        frames = await self._store.read(list(copies.values()), timeout)
        for copy in copies.values():
            if copy not in frames and self._store.stalled:
                self._store.lose(copy)
        return {task.key: frames[copy] for task, copy in copies.items() if copy in frames}
