"""Takes what a worker has done to save a result: sent it, written it, or found that it cannot."""

from __future__ import annotations

import os

from dask.typing import Key

from elastic_mpi.engine import wire
from elastic_mpi.engine.scheduler.results.keeper import Keeper
from elastic_mpi.engine.scheduler.results.space import SpaceReservations
from elastic_mpi.engine.scheduler.state.pool import PoolState
from elastic_mpi.engine.scheduler.state.records import TaskRecord, WorkerRecord

UNWRITTEN = "unwritten"  # This is the topic of a warning.


class CopyReceiver:
    def __init__(self, state: PoolState, keeper: Keeper, space: SpaceReservations) -> None:
        self._state = state
        self._keeper = keeper
        self._ledger = keeper.ledger
        self._space = space
        self._refused: set[TaskRecord] = set()  # No copy could stand in for these results.
        self._hosts_that_cannot_write: set[str] = set()

    @property
    def has_refused_any(self) -> bool:
        return bool(self._refused)

    def has_refused(self, task: TaskRecord) -> bool:
        return task in self._refused

    def tied_to(self, worker: WorkerRecord) -> list[TaskRecord]:
        return [task for task in self._refused if worker in task.tied_to]

    def local_paths_in_inputs(self, task: TaskRecord) -> list[bytes]:
        inputs = self._state.tasks.of(task.ts.dependencies) if self._refused else ()
        return list({each.local_path for each in inputs if each.local_path})

    def reserve(self, key: Key, worker: str, size: int) -> wire.FileGrant | None:
        task = self._state.tasks.get(key)
        writer = self._state.workers.get(worker)
        if task and writer and self._keeper.room.make_for_result(task, size):
            return self._space.give(task, writer, size)
        return None

    def take(self, task: TaskRecord, worker: WorkerRecord, report: wire.TaskReport) -> bool:
        """Take a worker's report, and return whether nothing more is to be done for a copy."""
        if frames := report.get("copy"):
            has_room = self._keeper.has_room_for(task, frames)
            if has_room:
                self._keeper.keep(task, frames)
            return has_room
        if "unpicklable" in report:
            self._refuse(task, "unpicklable", f"cannot be pickled ({report['unpicklable']})")
        elif "bound" in report or "local" in report:
            self._tie(task, worker, report)
        elif "written" in report and (space := self._space.take(task, report["file"])):
            self._on_written(worker, space.size, report["written"])
            self._keeper.keep_file(task, space)
        else:
            self.discard(task, worker, report)
            return False
        return True

    def discard(self, task: TaskRecord, worker: WorkerRecord, report: wire.TaskReport) -> None:
        """Take a report that brings no copy which is of use."""
        if "file" in report:
            self._space.withdraw(task, report["file"])
        if "written" in report:
            self._on_written(worker, report["size"], report["written"])
        if report.get("disk_full"):
            self._state.store.met_full_disk()
        if report.get("stalled"):
            self._state.store.report_stall()
        if "unwritten" in report:
            self._hosts_that_cannot_write.add(worker.place.host)
            self._state.log.warn(
                UNWRITTEN,
                f"A worker cannot write to the state folder ({report['unwritten']}). Its large "
                "results go to another section or through the coordinator, which is slower. Give "
                "--state-dir a folder that all hosts share.",
            )

    def forget_value(self, task: TaskRecord) -> None:
        if task in self._refused:
            self._refused.remove(task)
            task.tied_to = frozenset()
            task.local_path = None
        self._space.withdraw_all(task)

    def _on_written(self, worker: WorkerRecord, nbytes: int, seconds: float) -> None:
        self._ledger.measured(nbytes, seconds)
        self._hosts_that_cannot_write.discard(worker.place.host)
        if not self._hosts_that_cannot_write:
            self._state.log.cleared(UNWRITTEN)

    def _tie(self, task: TaskRecord, worker: WorkerRecord, report: wire.TaskReport) -> None:
        # A path that the task has only passed on goes with the worker that made it.
        inputs = self._state.tasks.of(task.ts.dependencies)
        task.tied_to = frozenset({worker}).union(*(each.tied_to for each in inputs))
        if "bound" in report:
            self._refuse(task, "bound", f"refers to {report['bound']}")
        else:
            task.local_path = report["local"]
            path = os.fsdecode(report["local"])
            self._refuse(task, "bound", f"refers to {path}, which is local to its job")

    def _refuse(self, task: TaskRecord, topic: str, why: str) -> None:
        self._refused.add(task)
        self._ledger.cannot_be_copied(task)
        self._state.log.warn(
            topic,
            f"The result of {task.key!r} {why}, so it is not kept. If its section goes it is "
            "computed again, and so are others like it.",
        )
