"""Keeps a task that runs again from finding an input as its last attempt may have changed it."""

from __future__ import annotations

from distributed.scheduler import TaskState

from elastic_mpi.engine.scheduler.results.receiver import CopyReceiver
from elastic_mpi.engine.scheduler.state.barriers import can_keep
from elastic_mpi.engine.scheduler.state.pool import PoolState
from elastic_mpi.engine.scheduler.state.records import Assignment, TaskRecord, WorkerRecord


class UsedInputs:
    def __init__(self, state: PoolState, receiver: CopyReceiver) -> None:
        self._state = state
        self._receiver = receiver

    def on_task_begun(self, assignment: Assignment) -> None:
        for dts in _private_inputs(assignment.task.ts):
            self.note(self._state.tasks[dts], assignment.task, assignment.worker)

    def may_change(self, task: TaskRecord) -> bool:
        return bool(_private_inputs(task.ts))

    def note(self, used: TaskRecord, user: TaskRecord, worker: WorkerRecord) -> None:
        used.used_by = user, worker

    def discard_for(self, user: TaskRecord) -> list[TaskRecord]:
        """Drop the replicas that a task's last attempt had. Return those to compute again."""
        only_ones = []
        for used in self._state.tasks.of(user.ts.dependencies):
            if used.used_by is None or used.used_by[0] is not user:
                continue
            worker = used.used_by[1]
            ts = used.ts
            others = (dts for dts in ts.waiters or () if dts is not user.ts)
            # A task that changes an input which it shares has no defined outcome.
            is_shared = any(dts.processing_on is worker.ws for dts in others)
            if is_shared or worker.ws not in (ts.who_has or ()):
                continue
            if ts.who_has != {worker.ws} or used.copy:
                used.used_by = None
                self._state.free_keys(worker, [used.key], "used")
                self._state.scheduler.remove_replica(ts, worker.ws)
            elif ts.run_spec and can_keep(ts) and not self._receiver.has_refused(used):
                only_ones.append(used)
        return only_ones


def _private_inputs(ts: TaskState) -> list[TaskState]:
    """List the inputs in memory that no other task is still to use."""
    alone = {ts}
    return [dts for dts in ts.dependencies if dts.who_has and (dts.waiters or alone) == alone]
