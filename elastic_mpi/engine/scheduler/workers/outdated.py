"""Replaces a worker that has imported another version of a module than its next task is for."""

from __future__ import annotations

from dask.typing import Key

from elastic_mpi.engine.scheduler.clients.snapshots import Snapshots
from elastic_mpi.engine.scheduler.state.pool import PoolState
from elastic_mpi.engine.scheduler.state.records import Stage, TaskRecord, Withhold, WorkerRecord
from elastic_mpi.engine.scheduler.workers.replacements import Replacements
from elastic_mpi.errors import ElasticMPIError


class OutdatedWorkers:
    def __init__(self, state: PoolState, snapshots: Snapshots, replacements: Replacements) -> None:
        self._state = state
        self._snapshots = snapshots
        self._replacements = replacements

    def on_report(self, key: Key, run_id: int, module: str, **_: object) -> None:
        if assignment := self._state.assignments.current(key, run_id):
            assignment.worker.outdated_for = assignment.task, module
            self._state.workers.withhold(assignment.worker, Withhold.OUTDATED)

    def tick(self) -> None:
        workers = self._state.workers
        for worker in workers.of(workers.withheld[Withhold.OUTDATED]):
            if worker.outdated_for and self._settle(worker, *worker.outdated_for):
                worker.outdated_for = None
                self._replacements.spare(worker, Withhold.OUTDATED)

    def _settle(self, worker: WorkerRecord, task: TaskRecord, module: str) -> bool:
        """Take the next step, and return whether that was the last."""
        running = self._state.assignments.running_on(worker)
        # A task that has seceded may be waiting for others to run here.
        has_seceded = any(each.has_seceded and each.stage is Stage.RUNNING for each in running)
        if has_seceded or task.stage is Stage.FORGOTTEN or not (task.snapshot and worker.rank):
            return True
        if running or not self._replacements.save(worker):
            return False
        unsaved = self._replacements.unsaved_on(worker)
        if stuck := [each for each in unsaved if each.ts in task.ts.dependencies]:
            error = ElasticMPIError(
                f"{task.key!r} is for a new version of {module}, but its input {stuck[0].key!r} "
                "cannot leave a worker that has the old one. Submit that input again."
            )
            self._snapshots.refuse(task, error)
        else:
            self._snapshots.choose_for_next_worker(worker.rank, task.snapshot)
            self._replacements.replace(worker, f"for another version of {module}")
        return True
