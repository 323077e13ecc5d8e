"""Holds copies of results in the coordinator, as opaque bytes, and stands in for a lost worker.

The keeper is not among the scheduler's workers, so users and shuffles never see it. It appears
as a result's holder only while no worker holds that result, under the scheduler's own address.
"""

from __future__ import annotations

import asyncio
import functools
import math
import time
from collections.abc import Collection, Iterable, Sequence
from typing import TYPE_CHECKING, Any

from dask.typing import Key
from distributed.comm import Comm
from distributed.core import Status
from distributed.protocol import Serialized
from distributed.scheduler import SchedulerState, TaskState, WorkerState

from elastic_mpi.core.keeping import SMALL, worth_keeping
from elastic_mpi.engine.parcel import sealed_value, size_of
from elastic_mpi.engine.runs import Run
from elastic_mpi.engine.shuffles import stands_for_state
from elastic_mpi.store.records import Frame
from elastic_mpi.store.vault import Copy, Vault

if TYPE_CHECKING:
    from elastic_mpi.engine.scheduler import PoolScheduler

READS_AT_ONCE = 8


def can_keep(ts: TaskState) -> bool:
    return not ts.actor and not stands_for_state(ts)


class Keeper:
    def __init__(self, scheduler: PoolScheduler, vault: Vault) -> None:
        self._scheduler = scheduler
        self.vault = vault
        self.enabled = scheduler.pool.settings.keep
        self.copies: dict[TaskState, Copy] = {}
        self._owners: dict[Copy, TaskState] = {}
        self._unkept_cost: dict[TaskState, float] = {}  # seconds that its loss would waste
        self._reading = asyncio.Semaphore(READS_AT_ONCE)
        vault.on_lost = self._lost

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

    def cost_so_far(self, ts: TaskState) -> float | None:
        """What its worker needs to know to tell whether a result is worth a copy."""
        if not self.enabled or not can_keep(ts):
            return None
        if ts.who_wants:
            return math.inf
        # An input's cost is spread over the tasks that use it.
        costs = self._unkept_cost
        return sum(costs.get(dts, 0.0) / len(dts.dependents) for dts in ts.dependencies)

    def finished(self, run: Run, nbytes: int, seconds: float, notes: dict[str, Any]) -> None:
        """Call this before Dask hears of the result, and so before any dependent is sent."""
        ts, copier = run.ts, self._scheduler.copier
        if (cost := self.cost_so_far(ts)) is None:
            return
        frames = notes.get("copy")
        if "unpicklable" in notes:
            copier.give_up(ts, notes["unpicklable"])
        elif frames and size_of(frames) <= self.vault.room:
            ts.set_nbytes(nbytes)
            self.keep(ts, frames)
        elif worth_keeping(cost + seconds, nbytes):
            copier.protect(ts, run.ws)
        else:
            self._unkept_cost[ts] = cost + seconds

    def keep(self, ts: TaskState, frames: Sequence[Frame]) -> None:
        label = self._scheduler.resume.label_result(ts)
        self.adopt(ts, self.vault.add(label, frames, size_of(frames), pinned=not ts.run_spec))

    def adopt(self, ts: TaskState, copy: Copy) -> None:
        self.copies[ts], self._owners[copy] = copy, ts

    def take_over(self, ts: TaskState) -> None:
        """Become a holder of a result that is kept."""
        SchedulerState.add_replica(self._scheduler, ts, self.stand_in)

    def hand_over(self, ts: TaskState) -> None:
        """A worker holds the result again."""
        if ts in self.stand_in.has_what:
            SchedulerState.remove_replica(self._scheduler, ts, self.stand_in)

    def forget(self, ts: TaskState) -> None:
        self._unkept_cost.pop(ts, None)
        if copy := self.copies.pop(ts, None):
            del self._owners[copy]
            self._scheduler.resume.release(copy)

    def _lost(self, copy: Copy) -> None:
        if (ts := self._owners.pop(copy, None)) is None:
            self._scheduler.resume.withdraw(copy)
            return
        del self.copies[ts]
        if ts in self.stand_in.has_what:
            self._scheduler.transitions({ts.key: "released"}, f"copy-lost-{time.time()}")
        else:
            self._scheduler.copier.protect(ts)

    def serves_best(self, keys: Iterable[Key]) -> list[Key]:
        """A worker is no quicker with a small result, and its task may be holding the GIL."""
        tasks, sole = self._scheduler.tasks, self.stand_in.has_what
        kept = (ts for key in keys if (ts := tasks.get(key)) in self.copies)
        return [ts.key for ts in kept if ts and (ts in sole or self.copies[ts].size <= 3 * SMALL)]

    async def read(self, keys: Iterable[Key]) -> dict[Key, Serialized]:
        tasks = self._scheduler.tasks
        wanted = {key: self.copies[ts] for key in keys if (ts := tasks.get(key)) in self.copies}
        frames = await self.vault.read(list(wanted.values()))
        return {key: sealed_value(frames[copy]) for key, copy in wanted.items() if copy in frames}

    async def serve(self, comm: Comm, keys: Collection[Key], who: str | None = None) -> Any:
        """Answer a worker's request for inputs as another worker would."""
        if self._reading.locked():
            return {"status": "busy"}
        async with self._reading:
            await comm.write({"status": "OK", "data": await self.read(keys)})
        await comm.read()
        return Status.dont_reply
