"""Gives the keeper's copies to workers and clients."""

from __future__ import annotations

import asyncio
import math
from collections.abc import Collection, Iterable, Sequence
from typing import Any

from dask.typing import Key
from distributed import Scheduler
from distributed.comm import Comm
from distributed.core import Status
from distributed.protocol import to_serialize

from elastic_mpi.core.results.cost import timeout_for
from elastic_mpi.engine.packing import sealed_value
from elastic_mpi.engine.scheduler.results.keeper import Keeper
from elastic_mpi.store.journal.pool_log import PoolLog
from elastic_mpi.store.results.copies import Copy, CopyStore
from elastic_mpi.store.results.records import Frame

READS_AT_ONCE = 8
WORKER_IS_QUICKER = 0.25  # seconds without an answer from the disk
RECOMPUTE_AFTER = 6  # times the patience for a copy of its size


class Reads:
    def __init__(
        self, scheduler: Scheduler, store: CopyStore, keeper: Keeper, log: PoolLog
    ) -> None:
        self._scheduler, self._store, self._keeper, self._log = scheduler, store, keeper, log
        self._reading = asyncio.Semaphore(READS_AT_ONCE)

    async def for_client(self, keys: Iterable[Key]) -> dict[Key, Sequence[Frame]]:
        """A worker is no quicker with a small result, and its task may be holding the GIL."""
        copies, tasks = self._copies(keys), self._scheduler.tasks
        sole = {key for key in copies if tasks[key] in self._keeper.stand_in.has_what}
        small = {k: c for k, c in copies.items() if k not in sole and c.whole_size < 2**20}
        frames = await self._store.read(list(small.values()), WORKER_IS_QUICKER)
        found = {key: frames[copy] for key, copy in small.items() if copy in frames}
        return found | await self._read(sole)

    async def serve(self, comm: Comm, keys: Collection[Key], **_: object) -> Any:
        """Answer a request for inputs as a worker would."""
        if self._reading.locked():
            return {"status": "busy"}
        async with self._reading:
            data = {key: sealed_value(frames) for key, frames in (await self._read(keys)).items()}
            await comm.write({"status": "OK", "data": data})
        await comm.read()
        return Status.dont_reply

    async def serve_own(self, comm: Comm, keys: Collection[Key], as_files: bool) -> Any:
        """Our own workers read files themselves, and unpickle each copy by itself."""
        copies = self._copies(keys) if as_files else {}
        paths = {key: str(self._store.path_of(c.space)) for key, c in copies.items() if c.space}
        labels = {key: copies[key].label.key for key in paths}
        async with self._reading:
            read = await self._read(key for key in keys if key not in paths)
            frames = {k: [to_serialize(frame or b"") for frame in v] for k, v in read.items()}
            await comm.write({"paths": paths, "labels": labels, "frames": frames})
        return Status.dont_reply

    def unusable(self, key: Key, why: str) -> None:
        for copy in self._copies([key]).values():
            text = f"The kept copy of {key!r} cannot be loaded ({why}), so it is not used."
            self._log.warn("unusable", text)
            self._store.lose(copy)

    def _copies(self, keys: Iterable[Key]) -> dict[Key, Copy]:
        tasks, copies = self._scheduler.tasks, self._keeper.copies
        found = (tasks.get(key) for key in keys)
        return {ts.key: copies[ts] for ts in found if ts in copies and ts.state == "memory"}

    async def _read(self, keys: Iterable[Key]) -> dict[Key, Sequence[Frame]]:
        """What the disk does not give in time is computed again. Scattered data must wait."""
        copies, tasks = self._copies(keys), self._scheduler.tasks
        patience = RECOMPUTE_AFTER * timeout_for(sum(c.whole_size for c in copies.values()))
        if not all(tasks[key].run_spec for key in copies):
            patience = math.inf
        frames = await self._store.read(list(copies.values()), patience)
        for copy in copies.values():
            if copy not in frames and self._store.stalled:
                self._store.lose(copy)
        return {key: frames[copy] for key, copy in copies.items() if copy in frames}
