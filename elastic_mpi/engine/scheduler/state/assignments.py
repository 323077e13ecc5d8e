"""Follows each task from its sending to its outcome. Dask knows only which worker has it."""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from itertools import chain

from dask.typing import Key

from elastic_mpi.engine.scheduler.state.barriers import is_barrier
from elastic_mpi.engine.scheduler.state.records import Assignment, Stage, TaskRecord, WorkerRecord
from elastic_mpi.engine.scheduler.state.sections import Clock
from elastic_mpi.engine.scheduler.state.tasks import TaskTable

# These are the assignments of one worker and one kind, oldest first.
AssignmentGroup = dict[Assignment, None]


class AssignmentTable:
    """Moves an assignment through its stages: sent, perhaps retracting, running and returned."""

    def __init__(self, tasks: TaskTable, clock: Clock) -> None:
        self._tasks = tasks
        self._clock = clock
        self.unbegun: dict[Assignment, None] = {}
        self.begun: dict[Assignment, None] = {}
        # These have been sent, and could still go to another worker.
        self.movable: dict[WorkerRecord, dict[Hashable, AssignmentGroup]] = {}

    def __iter__(self) -> Iterator[Assignment]:
        return chain(self.begun, self.unbegun)

    def current(self, key: Key, run_id: int | None) -> Assignment | None:
        """Return the assignment that a message is about, or None if that is an earlier one."""
        task = self._tasks.get(key)
        assignment = task.assignment if task else None
        return assignment if assignment and assignment.run_id == run_id else None

    def on(self, worker: WorkerRecord) -> list[Assignment]:
        return [task.assignment for task in self._tasks.of(worker.ws.processing) if task.assignment]

    def running_on(self, worker: WorkerRecord) -> list[Assignment]:
        return [assignment for assignment in self.on(worker) if assignment in self.begun]

    def age_of(self, assignment: Assignment) -> float:
        return 0.0 if assignment.started_at is None else self._clock() - assignment.started_at

    def add(self, task: TaskRecord, worker: WorkerRecord, kind: Hashable) -> Assignment:
        ts = task.ts
        assert ts.run_id is not None
        assignment = Assignment(task, worker, ts.run_id, self._clock(), kind)
        task.assignment = assignment
        self.unbegun[assignment] = None
        if not ts.actor and not is_barrier(ts):
            self.movable.setdefault(worker, {}).setdefault(kind, {})[assignment] = None
        return assignment

    def mark_retracting(self, assignment: Assignment) -> None:
        self._move(assignment, Stage.RETRACTING)

    def mark_running(self, assignment: Assignment, seconds_ago: float = 0.0) -> None:
        if assignment.started_at is None:
            assignment.started_at = self._clock() - seconds_ago
            del self.unbegun[assignment]
            self.begun[assignment] = None
            if assignment.stage is not Stage.RETURNED:
                self._move(assignment, Stage.RUNNING)

    def mark_returned(self, assignment: Assignment) -> None:
        self._move(assignment, Stage.RETURNED)

    def mark_settled(self, assignment: Assignment) -> None:
        assignment.is_settled = True

    def remove(self, assignment: Assignment) -> None:
        assignment.task.assignment = None
        self.unbegun.pop(assignment, None)
        self.begun.pop(assignment, None)
        self._unlist_movable(assignment)

    def _move(self, assignment: Assignment, stage: Stage) -> None:
        self._unlist_movable(assignment)
        assignment.stage = stage

    def _unlist_movable(self, assignment: Assignment) -> None:
        kinds = self.movable.get(assignment.worker)
        group = kinds.get(assignment.kind) if kinds else None
        if kinds and group and assignment in group:
            del group[assignment]
            if not group:
                del kinds[assignment.kind]
            if not kinds:
                del self.movable[assignment.worker]
