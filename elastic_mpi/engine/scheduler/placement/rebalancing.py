"""Picks tasks that wait on one worker for another that is free, such as one that has just joined.

This takes the place of Dask's work stealing, which runs once a second, counts threads but not
resources, and cannot take anything from a worker whose task holds the GIL.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Hashable, Iterator
from itertools import islice

from distributed.scheduler import TaskState, WorkerState

from elastic_mpi.core.placement.pacing import free_slots, tasks_per_move, worth_moving
from elastic_mpi.engine.scheduler.placement.choice import WorkerChoice
from elastic_mpi.engine.scheduler.placement.retractions import Retractions
from elastic_mpi.engine.scheduler.state.assignments import AssignmentGroup
from elastic_mpi.engine.scheduler.state.pool import PoolState
from elastic_mpi.engine.scheduler.state.records import Assignment, TaskRecord, WorkerRecord

STUCK_AFTER = 0.2  # A task with a free thread and all its inputs would have begun by then.
TAKERS_COMPARED = 16


class Rebalancing:
    def __init__(self, state: PoolState, choice: WorkerChoice, retractions: Retractions) -> None:
        self._state = state
        self._scheduler = state.scheduler
        self._movable = state.assignments.movable
        self._choice = choice
        self._retractions = retractions

    def mark_tried(self, worker: WorkerRecord) -> None:
        """Note that a worker is no newcomer, which would get tasks whatever their inputs cost."""
        worker.is_tried = True

    def retract_too_long(self) -> None:
        """Take back tasks whose section's time has run short while they waited there."""
        lacking: dict[Hashable, set[WorkerState]] = {}
        for worker, kinds in list(self._movable.items()):
            for kind, group in list(kinds.items()):
                if kind not in lacking:
                    lacking[kind] = self._lacking_time(next(iter(group)).task)
                if worker.ws in lacking[kind]:
                    why = "its section has too little time left"
                    for assignment in list(group):
                        self._retractions.ask(assignment, None, why)

    def _lacking_time(self, task: TaskRecord) -> set[WorkerState]:
        is_timed = self._state.limits.declared_duration(task)
        return self._scheduler.running - self._choice.eligible(task) if is_timed else set()

    def tick(self) -> None:
        if not self._movable:
            return
        unanswered = self._retractions.unanswered
        promised = {retraction.target for retraction in unanswered.values()}
        with_room = self._state.workers.of(self._scheduler.idle_task_count)
        free = [w for w in with_room if _busy_threads(w) < w.ws.nthreads and w not in promised]
        if not free:
            return
        leaving = Counter(assignment.worker for assignment in unanswered)
        takers: dict[Hashable, list[WorkerRecord]] = {}
        taken: set[WorkerRecord] = set()
        for worker in sorted(self._movable, key=_busy_threads, reverse=True):
            for kind, group in list(self._movable[worker].items()):
                surplus = self._surplus(group, leaving[worker])
                if surplus > 0:
                    if kind not in takers:
                        takers[kind] = self._takers(next(iter(group)), free)
                    leaving[worker] += self._share_out(group, surplus, takers[kind], taken)
            if len(taken) == len(free):
                return

    def _surplus(self, group: AssignmentGroup, leaving: int) -> int:
        """Return how many of these tasks cannot begin where they are."""
        oldest = next(iter(group))
        ws = oldest.worker.ws
        if ws not in self._scheduler.running or self._is_stuck(oldest):
            return len(group)
        over = [_busy_threads(oldest.worker) - ws.nthreads]
        for name, need in (oldest.task.ts.resource_restrictions or {}).items():
            if need > 0:
                over.append(math.ceil((ws.used_resources[name] - ws.resources.get(name, 0)) / need))
        return min(len(group), max(over) - leaving)

    def _is_stuck(self, assignment: Assignment) -> bool:
        """Return whether a task is behind one that holds the GIL, or that must run alone."""
        worker = assignment.worker
        if self._state.clock() - assignment.sent_at < STUCK_AFTER or not worker.supervisor:
            return False
        unbegun = sum(map(len, self._movable[worker].values()))
        needed = worker.ws.needs_what
        has_inputs = not needed or needed.keys().isdisjoint(assignment.task.ts.dependencies)
        return has_inputs and _busy_threads(worker) > unbegun

    def _takers(self, assignment: Assignment, free: list[WorkerRecord]) -> list[WorkerRecord]:
        welcoming = self._choice.welcoming(assignment, free)
        return [worker for worker in welcoming if _free_slots(worker, assignment.task.ts)]

    def _share_out(
        self,
        group: AssignmentGroup,
        surplus: int,
        takers: list[WorkerRecord],
        taken: set[WorkerRecord],
    ) -> int:
        """Move up to `surplus` tasks to workers that are not `taken`, and return how many."""
        moved = 0
        while moved < surplus and group:
            newest = next(reversed(group))
            ts = newest.task.ts
            compared = islice(_untaken(takers, taken), TAKERS_COMPARED)
            candidates = [worker for worker in compared if self._is_worth_moving(newest, worker)]
            if not candidates:
                break
            target = min(candidates, key=lambda each: self._scheduler.get_comm_cost(ts, each.ws))
            why = "a worker was free" if target.is_tried else "a worker joined"
            taken.add(target)
            self.mark_tried(target)
            slots = _free_slots(target, ts)
            left = surplus - moved
            duration = ts.prefix.duration_average
            per_slot = 1 if ts.dependencies else tasks_per_move(duration, newest.sent_bytes)
            count = max(min(slots, left), min(slots * per_slot, left // 2))
            for assignment in list(islice(reversed(group), count)):
                self._retractions.ask(assignment, target, why)
            moved += count
        return moved

    def _is_worth_moving(self, assignment: Assignment, target: WorkerRecord) -> bool:
        source = assignment.worker.ws
        if target.ws is source:
            return False
        if not target.is_tried or source not in self._scheduler.running:
            return True
        waited = self._state.clock() - assignment.sent_at
        transfer = self._scheduler.get_comm_cost(assignment.task.ts, target.ws)
        return worth_moving(waited, source.occupancy / source.nthreads, transfer)


def _busy_threads(worker: WorkerRecord) -> int:
    """Count the threads that a worker's tasks would take, which may be more than it has."""
    return len(worker.ws.processing) - len(worker.ws.long_running) + worker.abandoned_threads


def _free_slots(worker: WorkerRecord, ts: TaskState) -> int:
    ws = worker.ws
    available = {name: total - ws.used_resources[name] for name, total in ws.resources.items()}
    return free_slots(
        ws.nthreads - _busy_threads(worker), ts.resource_restrictions or {}, available
    )


def _untaken(takers: list[WorkerRecord], taken: set[WorkerRecord]) -> Iterator[WorkerRecord]:
    while takers and takers[-1] in taken:
        takers.pop()
    return (worker for worker in reversed(takers) if worker not in taken)
