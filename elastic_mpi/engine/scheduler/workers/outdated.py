"""Replaces a worker that has imported another version of a module than its next task is for."""

from __future__ import annotations

from dask.typing import Key
from distributed.scheduler import TaskState, WorkerState

from elastic_mpi.engine.scheduler.attempts.replacements import Replacements
from elastic_mpi.engine.scheduler.clients.snapshots import Snapshots
from elastic_mpi.engine.scheduler.state.assignments import Assignments
from elastic_mpi.engine.scheduler.state.workers import Roster
from elastic_mpi.errors import ElasticMPIError

PURPOSE = "outdated"


class OutdatedWorkers:
    def __init__(
        self,
        roster: Roster,
        assignments: Assignments,
        snapshots: Snapshots,
        replacements: Replacements,
    ) -> None:
        self._roster, self._assignments = roster, assignments
        self._snapshots, self._replacements = snapshots, replacements
        self._waiting: dict[WorkerState, tuple[TaskState, str]] = {}  # for which task and module

    def reported(self, key: Key, run_id: int, module: str, **_: object) -> None:
        if assignment := self._assignments.current(key, run_id):
            self._waiting[assignment.ws] = assignment.ts, module
            self._replacements.hold(assignment.ws, PURPOSE)

    def tick(self) -> None:
        for ws, (ts, module) in list(self._waiting.items()):
            if not self._roster.has_rank(ws) or self._settle(ws, ts, module):
                del self._waiting[ws]
                self._replacements.let_go(ws, PURPOSE)

    def _settle(self, ws: WorkerState, ts: TaskState, module: str) -> bool:
        """Take the next step, and return whether that was the last."""
        snapshot, running = self._snapshots.of(ts), self._assignments.running_on(ws)
        if snapshot is None or any(
            each.ts in ws.long_running for each in running if not each.has_returned
        ):
            return True  # A task that has seceded may be waiting for others to run here.
        if running or not self._replacements.save(ws):
            return False
        if stuck := ts.dependencies.intersection(self._replacements.unsaved_on(ws)):
            self._snapshots.impossible[ts] = ElasticMPIError(
                f"{ts.key!r} is for a new version of {module}, but its input {stuck.pop().key!r} "
                "cannot leave a worker that has the old one. Submit that input again."
            )
        else:
            self._snapshots.wanted[self._roster.supervised[ws].rank.peer] = snapshot
            self._replacements.replace(ws, f"for another version of {module}")
        return True
