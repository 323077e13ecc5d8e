"""Picks tasks that wait on one worker for another that is free, such as one that has just joined.

This takes the place of Dask's work stealing, which runs once a second, counts threads but not
resources, and cannot take anything from a worker whose task holds the GIL.
"""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Hashable, Iterator

from distributed import Scheduler
from distributed.scheduler import TaskState, WorkerState

from elastic_mpi.core.placement.pacing import free_slots, tasks_per_move, worth_moving
from elastic_mpi.engine.scheduler.placement.choice import WorkerChoice
from elastic_mpi.engine.scheduler.placement.retractions import Retractions
from elastic_mpi.engine.scheduler.state.abandoned import AbandonedAttempts
from elastic_mpi.engine.scheduler.state.assignments import Assignment, Assignments, Group
from elastic_mpi.engine.scheduler.state.workers import Roster

STUCK_AFTER = 0.2  # a task with a free thread and all its inputs would have begun by now
TAKERS_COMPARED = 16


class Rebalancing:
    def __init__(
        self,
        scheduler: Scheduler,
        roster: Roster,
        assignments: Assignments,
        abandoned: AbandonedAttempts,
        placement: WorkerChoice,
        recalls: Retractions,
    ) -> None:
        self._scheduler, self._roster, self._movable = scheduler, roster, assignments.movable
        self._abandoned, self._placement, self._recalls = abandoned, placement, recalls
        self.newcomers: set[WorkerState] = set()  # they have run nothing yet

    def recall_the_too_long(self) -> None:
        """A section's time can run short while a task waits there."""
        lacking: dict[Hashable, set[WorkerState]] = {}
        for ws, kinds in list(self._movable.items()):
            for kind, group in list(kinds.items()):
                if kind not in lacking:
                    lacking[kind] = self._placement.lacking_time(next(iter(group)).ts)
                if ws in lacking[kind]:
                    for assignment in list(group):
                        self._recalls.ask(assignment, None, "its section has too little time left")

    def tick(self, now: float) -> None:
        if not self._movable:
            return
        promised = {recall.target for recall in self._recalls.unanswered.values()}
        with_room = self._scheduler.idle_task_count
        free = [ws for ws in with_room if self._active(ws) < ws.nthreads and ws not in promised]
        if not free:
            return
        leaving = Counter(assignment.ws for assignment in self._recalls.unanswered)
        takers: dict[Hashable, list[WorkerState]] = {}
        taken: set[WorkerState] = set()
        for ws in sorted(self._movable, key=self._active, reverse=True):
            for kind, group in list(self._movable[ws].items()):
                surplus = self._surplus(ws, group, leaving[ws], now)
                if surplus > 0:
                    if kind not in takers:
                        takers[kind] = self._takers(next(iter(group)).ts, free)
                    leaving[ws] += self._share_out(group, surplus, takers[kind], taken, now)
            if len(taken) == len(free):
                return

    def _surplus(self, ws: WorkerState, group: Group, leaving: int, now: float) -> int:
        """How many of these tasks cannot begin where they are."""
        oldest = next(iter(group))
        over = [self._active(ws) - ws.nthreads]
        for name, need in (oldest.ts.resource_restrictions or {}).items():
            if need > 0:
                over.append(math.ceil((ws.used_resources[name] - ws.resources.get(name, 0)) / need))
        if ws not in self._scheduler.running or self._is_stuck(oldest, now):
            return len(group)
        return min(len(group), max(over) - leaving)

    def _is_stuck(self, assignment: Assignment, now: float) -> bool:
        """Behind a task that holds the GIL, or one that must run alone."""
        ws, inputs = assignment.ws, assignment.ts.dependencies
        if now - assignment.sent_at < STUCK_AFTER or ws not in self._roster.supervised:
            return False
        unstarted = sum(map(len, self._movable[ws].values()))
        has_inputs = not ws.needs_what or ws.needs_what.keys().isdisjoint(inputs)
        return has_inputs and self._active(ws) > unstarted

    def _takers(self, ts: TaskState, free: list[WorkerState]) -> list[WorkerState]:
        eligible, welcomes = self._placement.eligible(ts), self._placement.welcomes
        return [ws for ws in free if ws in eligible and self._slots(ws, ts) and welcomes(ts, ws)]

    def _share_out(
        self,
        group: Group,
        surplus: int,
        takers: list[WorkerState],
        taken: set[WorkerState],
        now: float,
    ) -> int:
        moved = 0
        while moved < surplus and group:
            newest = next(reversed(group))
            ts, compared = newest.ts, itertools.islice(_untaken(takers, taken), TAKERS_COMPARED)
            candidates = [ws for ws in compared if self._is_worth(newest, ws, now)]
            if not candidates:
                break
            target = min(candidates, key=lambda ws: self._scheduler.get_comm_cost(ts, ws))
            why = "a worker joined" if target in self.newcomers else "a worker was free"
            taken.add(target)
            self.newcomers.discard(target)
            slots, left = self._slots(target, ts), surplus - moved
            each = 1 if ts.dependencies else tasks_per_move(ts.prefix.duration_average, newest.size)
            count = max(min(slots, left), min(slots * each, left // 2))
            for assignment in list(itertools.islice(reversed(group), count)):
                self._recalls.ask(assignment, target, why)
            moved += count
        return moved

    def _is_worth(self, assignment: Assignment, target: WorkerState, now: float) -> bool:
        source = assignment.ws
        if target is source:
            return False
        if target in self.newcomers or source not in self._scheduler.running:
            return True
        transfer = self._scheduler.get_comm_cost(assignment.ts, target)
        return worth_moving(now - assignment.sent_at, source.occupancy / source.nthreads, transfer)

    def _active(self, ws: WorkerState) -> int:
        abandoned = self._abandoned.threads_on(ws) if self._abandoned.by_worker else 0
        return len(ws.processing) - len(ws.long_running) + abandoned

    def _slots(self, ws: WorkerState, ts: TaskState) -> int:
        available = {name: total - ws.used_resources[name] for name, total in ws.resources.items()}
        return free_slots(ws.nthreads - self._active(ws), ts.resource_restrictions or {}, available)


def _untaken(takers: list[WorkerState], taken: set[WorkerState]) -> Iterator[WorkerState]:
    while takers and takers[-1] in taken:
        takers.pop()
    return (ws for ws in reversed(takers) if ws not in taken)
