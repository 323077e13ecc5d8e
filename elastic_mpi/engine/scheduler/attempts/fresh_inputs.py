"""Gives a task fresh inputs when it was taken off a worker that stays.

Its attempt may have changed them in place there. That attempt may also have begun without the
scheduler's knowledge, so the task is held until the worker has said whether it has.
"""

from __future__ import annotations

from dataclasses import dataclass

from elastic_mpi.engine import wire
from elastic_mpi.engine.scheduler.attempts.consistency import Consistency
from elastic_mpi.engine.scheduler.results import Results
from elastic_mpi.engine.scheduler.state.pool import PoolState
from elastic_mpi.engine.scheduler.state.records import Assignment, Hold


@dataclass(slots=True)
class _Interrupted:
    assignment: Assignment
    is_known: bool  # It is known whether the attempt has begun.
    was_asked: bool = False


class FreshInputs:
    def __init__(self, state: PoolState, results: Results, consistency: Consistency) -> None:
        self._state = state
        self._tracker = results.tracker
        self._used_inputs = results.used_inputs
        self._consistency = consistency
        self._by_run_id: dict[int, _Interrupted] = {}

    def on_left_worker(self, assignment: Assignment) -> None:
        task = assignment.task
        worker = assignment.worker
        if assignment.is_settled or worker.has_left or not self._used_inputs.may_change(task):
            self._tracker.on_task_stopped(task)
            return
        # The task counts as running for now, so that no copy is made of a changed input.
        self._tracker.on_task_begun(task)
        self._state.tasks.hold(task, Hold.INPUTS)
        is_known = assignment.started_at is not None or not worker.supervisor
        self._by_run_id[assignment.run_id] = _Interrupted(assignment, is_known)

    def on_started(self, run_id: int) -> None:
        """Take the news of an attempt's start that has crossed its task's release."""
        if interrupted := self._by_run_id.get(run_id):
            self._used_inputs.on_task_begun(interrupted.assignment)
            interrupted.is_known = True

    def on_ended(self, run_id: int) -> None:
        """Hear that a worker runs no such attempt. The news of a start would have come first."""
        if interrupted := self._by_run_id.get(run_id):
            interrupted.is_known = True

    def tick(self) -> None:
        for run_id, interrupted in list(self._by_run_id.items()):
            task = interrupted.assignment.task
            worker = interrupted.assignment.worker
            if interrupted.is_known or worker.has_left or not task.is_unfinished:
                del self._by_run_id[run_id]
                if task.is_unfinished:
                    self._consistency.compute_again(self._used_inputs.discard_for(task))
                self._tracker.on_task_stopped(task)
                self._state.tasks.unhold(task, Hold.INPUTS)
            elif not interrupted.was_asked:
                # By now the worker has been told to drop the task, so it cannot begin it later.
                interrupted.was_asked = True
                self._state.scheduler.worker_send(worker.address, wire.report_end(task.key, run_id))
