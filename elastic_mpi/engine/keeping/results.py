"""What happens to a result's copies as Dask finishes, spreads, loses and releases it."""

from __future__ import annotations

import contextlib
import math
import time
from collections.abc import Callable, Iterable

from distributed import Scheduler
from distributed.scheduler import TaskState, WorkerState

from elastic_mpi.core.keeping import worth_keeping
from elastic_mpi.engine.keeping.copier import Copier
from elastic_mpi.engine.keeping.keeper import Keeper
from elastic_mpi.engine.keeping.resume import Resume
from elastic_mpi.engine.keeping.shuffles import can_keep
from elastic_mpi.engine.packing import size_of
from elastic_mpi.engine.wire import Notes
from elastic_mpi.store.copies import Copy, CopyStore


class Results:
    def __init__(
        self, scheduler: Scheduler, store: CopyStore, resume: Resume, keeper: Keeper, copier: Copier
    ) -> None:
        self._scheduler, self._store = scheduler, store
        self._resume, self._keeper, self._copier = resume, keeper, copier
        self._unkept_cost: dict[TaskState, float] = {}  # seconds that its loss would waste
        store.on_lost = self._copy_lost

    def cost_so_far(self, ts: TaskState) -> float | None:
        """What its worker needs to know to tell whether a result is worth a copy."""
        if not self._keeper.enabled or not can_keep(ts):
            return None
        if ts.who_wants:
            return math.inf
        # An input's cost is spread over the tasks that use it.
        costs = self._unkept_cost
        return sum(costs.get(dts, 0.0) / len(dts.dependents) for dts in ts.dependencies)

    def fingerprint(self, ts: TaskState, digest: bytes | None) -> str | None:
        return self._resume.fingerprint(ts, digest)

    def finished(
        self,
        ts: TaskState,
        ws: WorkerState,
        fingerprint: str | None,
        nbytes: int,
        seconds: float,
        notes: Notes,
    ) -> None:
        """Call this before Dask hears of the result, and so before any dependent is sent."""
        self._resume.fingerprints[ts] = fingerprint
        if (cost := self.cost_so_far(ts)) is None:
            return
        frames = notes.get("copy")
        if "unpicklable" in notes:
            self._copier.give_up(ts, notes["unpicklable"])
        elif frames and size_of(frames) <= self._store.room:
            ts.set_nbytes(nbytes)
            self._keeper.keep(ts, frames)
        elif worth_keeping(cost + seconds, nbytes):
            self._copier.protect(ts, ws)
        else:
            self._unkept_cost[ts] = cost + seconds

    def reuse(self, wanted: Iterable[TaskState]) -> None:
        """Put in memory what a new graph can take from an earlier run or a dead client."""
        for ts, copy in self._resume.reusable(wanted):
            ts.state, ts.type = "memory", "kept"
            ts.set_nbytes(copy.label.meta["n"])
            self._keeper.adopt(ts, copy)
            self._keeper.take_over(ts)

    def gained_holder(self, ts: TaskState, ws: WorkerState) -> None:
        if len(ts.who_has or ()) > 1:
            self._keeper.hand_over(ts)
            self._copier.gained_holder(ts, ws)

    def lose_holder(self, ts: TaskState, ws: WorkerState, remove: Callable[[], None]) -> None:
        """The keeper steps in before Dask's `remove`, so that the result always has a holder."""
        if stepping_in := ts.who_has == {ws} and ts in self._keeper.copies:
            self._keeper.take_over(ts)
        remove()
        self._copier.lost_holder(ts)
        if stepping_in:  # or a worker that waits for it would ask only a second later
            scheduler = self._scheduler
            for waiting in {dts.processing_on for dts in ts.waiters or ()}:
                if waiting and waiting.address in scheduler.stream_comms:
                    with contextlib.suppress(OSError):
                        scheduler.handle_request_refresh_who_has([ts.key], waiting.address, "kept")

    def forget(self, ts: TaskState, *, for_later: bool = False) -> None:
        """With `for_later` its copy is offered to the next graph that asks for the same."""
        self._unkept_cost.pop(ts, None)
        self._keeper.forget(ts, for_later=for_later)
        self._copier.forget(ts)
        self._resume.fingerprints.pop(ts, None)

    @property
    def depend_on_workers(self) -> bool:
        """Whether the last section would take results with it that a drain cannot save."""
        return self._copier.leaves_unkept if self._keeper.enabled else bool(self._scheduler.tasks)

    def totals(self) -> dict[str, int]:
        return {
            "results": len(self._keeper.copies),
            "bytes": self._store.used,
            "limit": self._store.limit,
            "mirrored": len(self._copier.mirrored),
            "reused": self._resume.reused,
        }

    def _copy_lost(self, copy: Copy) -> None:
        if (ts := self._keeper.disown(copy)) is None:
            self._resume.withdraw(copy)
        elif ts in self._keeper.stand_in.has_what:
            self._scheduler.transitions({ts.key: "released"}, f"copy-lost-{time.time()}")
        else:
            self._copier.protect(ts)
