"""Holds copies of results in the coordinator, as opaque bytes, and stands in for a lost worker.

The keeper is not among the scheduler's workers, so users and shuffles never see it. It appears
as a result's holder only while no worker holds that result, under the scheduler's own address.
"""

from __future__ import annotations

import asyncio
import functools
from collections.abc import Collection, Iterable, Sequence
from typing import Any

from dask.typing import Key
from distributed import Scheduler
from distributed.comm import Comm
from distributed.core import Status
from distributed.protocol import Serialized
from distributed.scheduler import SchedulerState, TaskState, WorkerState

from elastic_mpi.core.keeping import SMALL
from elastic_mpi.engine.keeping.resume import Resume
from elastic_mpi.engine.packing import sealed_value, size_of
from elastic_mpi.store.copies import Copy, CopyStore
from elastic_mpi.store.records import Frame

READS_AT_ONCE = 8


class Keeper:
    def __init__(
        self, scheduler: Scheduler, store: CopyStore, resume: Resume, *, enabled: bool
    ) -> None:
        self._scheduler, self._store, self._resume = scheduler, store, resume
        self.enabled = enabled
        self.copies: dict[TaskState, Copy] = {}
        self._owners: dict[Copy, TaskState] = {}
        self._reading = asyncio.Semaphore(READS_AT_ONCE)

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
        stand_in.metrics["memory"] = 0  # the dashboard shows it for each holder of a task
        return stand_in

    def keep(self, ts: TaskState, frames: Sequence[Frame]) -> None:
        label = self._resume.label_result(ts)
        self.adopt(ts, self._store.add(label, frames, size_of(frames), pinned=not ts.run_spec))

    def adopt(self, ts: TaskState, copy: Copy) -> None:
        self.copies[ts], self._owners[copy] = copy, ts

    def take_over(self, ts: TaskState) -> None:
        """Become a holder of a result that is kept."""
        SchedulerState.add_replica(self._scheduler, ts, self.stand_in)

    def hand_over(self, ts: TaskState) -> None:
        """A worker holds the result again."""
        if ts in self.stand_in.has_what:
            SchedulerState.remove_replica(self._scheduler, ts, self.stand_in)

    def forget(self, ts: TaskState, *, for_later: bool) -> None:
        if copy := self.copies.pop(ts, None):
            del self._owners[copy]
            self._resume.release(copy, for_later=for_later)

    def disown(self, copy: Copy) -> TaskState | None:
        """The copy is lost. Returns whose it was, if it was in use."""
        if ts := self._owners.pop(copy, None):
            del self.copies[ts]
        return ts

    def serves_best(self, keys: Iterable[Key]) -> list[Key]:
        """A worker is no quicker with a small result, and its task may be holding the GIL."""
        tasks, sole = self._scheduler.tasks, self.stand_in.has_what
        kept = (ts for key in keys if (ts := tasks.get(key)) in self.copies)
        return [ts.key for ts in kept if ts and (ts in sole or self.copies[ts].size <= 3 * SMALL)]

    async def read(self, keys: Iterable[Key]) -> dict[Key, Serialized]:
        tasks = self._scheduler.tasks
        wanted = {key: self.copies[ts] for key in keys if (ts := tasks.get(key)) in self.copies}
        frames = await self._store.read(list(wanted.values()))
        return {key: sealed_value(frames[copy]) for key, copy in wanted.items() if copy in frames}

    async def serve(self, comm: Comm, keys: Collection[Key], **_: object) -> Any:
        """Answer a worker's request for inputs as another worker would."""
        if self._reading.locked():
            return {"status": "busy"}
        async with self._reading:
            await comm.write({"status": "OK", "data": await self.read(keys)})
        await comm.read()
        return Status.dont_reply
