"""Takes what a worker has done to save a result: sent it, written it, or found that it cannot."""

from __future__ import annotations

import os
from typing import Any

from dask.typing import Key
from distributed import Scheduler
from distributed.scheduler import TaskState, WorkerState

from elastic_mpi.core.results.ledger import Ledger
from elastic_mpi.engine.scheduler.results.keeper import Keeper
from elastic_mpi.engine.scheduler.results.space import SpaceReservations
from elastic_mpi.engine.wire import TaskReport
from elastic_mpi.store.journal.pool_log import PoolLog
from elastic_mpi.store.results.copies import CopyStore


class CopyReceiver:
    def __init__(
        self,
        scheduler: Scheduler,
        ledger: Ledger[TaskState],
        store: CopyStore,
        keeper: Keeper,
        grants: SpaceReservations,
        log: PoolLog,
    ) -> None:
        self._scheduler, self._ledger, self._store = scheduler, ledger, store
        self._keeper, self._grants, self._log = keeper, grants, log
        self.refused: set[TaskState] = set()  # results that no copy could stand in for
        self._ties: dict[TaskState, set[WorkerState]] = {}  # the workers that each one goes with
        self.local_paths: dict[TaskState, bytes] = {}

    def reserve(self, key: Key, worker: str, size: int) -> dict[str, Any] | None:
        ts, ws = self._scheduler.tasks.get(key), self._scheduler.workers.get(worker)
        return self._grants.give(ts, ws, size) if ts and ws and size <= self._keeper.room else None

    def take(self, ts: TaskState, ws: WorkerState, notes: TaskReport) -> bool:
        """Returns whether that settles it."""
        if frames := notes.get("copy"):
            if taken := self._keeper.takes(frames):
                self._keeper.keep(ts, frames)
            return taken
        if "unpicklable" in notes:
            return self._refuse(ts, "unpicklable", f"cannot be pickled ({notes['unpicklable']})")
        if "bound" in notes or "local" in notes:
            return self._tie(ts, ws, notes)
        if "written" in notes and (space := self._grants.take(ts, notes["file"])):
            self._ledger.measured(space.size, notes["written"])
            self._keeper.keep_file(ts, space)
            return True
        self.discard(ts, notes)
        return False

    def discard(self, ts: TaskState, notes: TaskReport) -> None:
        if "file" in notes:
            self._grants.withdraw(ts, notes["file"])
        if "written" in notes:
            self._ledger.measured(notes["size"], notes["written"])
        if notes.get("stalled"):
            self._store.report_stall()
        if "unwritten" in notes:
            self._log.warn(
                "unwritten",
                f"A worker cannot write to the state folder ({notes['unwritten']}). Its large "
                "results go to another section or through the coordinator, which is slower. Give "
                "--state-dir a folder that all hosts share.",
            )

    def forget(self, ts: TaskState) -> None:
        self.refused.discard(ts)
        self._ties.pop(ts, None)
        self.local_paths.pop(ts, None)
        self._grants.withdraw_all(ts)

    def is_tied(self, ts: TaskState) -> bool:
        return ts in self._ties

    def tied_to(self, ws: WorkerState) -> list[TaskState]:
        return [ts for ts, workers in self._ties.items() if ws in workers]

    def _tie(self, ts: TaskState, ws: WorkerState, notes: TaskReport) -> bool:
        """A path that it has only passed on goes with the worker that made it."""
        self._ties[ts] = {ws}.union(*(self._ties.get(dts, ()) for dts in ts.dependencies))
        if "bound" in notes:
            return self._refuse(ts, "bound", f"refers to {notes['bound']}")
        self.local_paths[ts] = notes["local"]
        where = f"{os.fsdecode(notes['local'])}, which is local to its job"
        return self._refuse(ts, "bound", f"refers to {where}")

    def _refuse(self, ts: TaskState, topic: str, why: str) -> bool:
        self.refused.add(ts)
        self._ledger.cannot_be_copied(ts)
        self._log.warn(
            topic,
            f"The result of {ts.key!r} {why}, so it is not kept. If its section goes it is "
            "computed again, and so are others like it.",
        )
        return True
