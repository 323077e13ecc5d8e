"""Takes a task back from a worker that has not begun it, and sends it elsewhere."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from dataclasses import dataclass

from dask.typing import Key
from distributed import Scheduler
from distributed.scheduler import WorkerState

from elastic_mpi.core.placement.pacing import prefetch_depth
from elastic_mpi.core.pool.messages import Barrier
from elastic_mpi.engine import wire
from elastic_mpi.engine.carried import Carried
from elastic_mpi.engine.compat.probe import works
from elastic_mpi.engine.compat.uses import Patch
from elastic_mpi.engine.scheduler.shuffle.p2p import Requeue
from elastic_mpi.engine.scheduler.state.abandoned import AbandonedAttempts
from elastic_mpi.engine.scheduler.state.assignments import Assignment, Assignments
from elastic_mpi.engine.scheduler.state.sections import Clock, Sections
from elastic_mpi.engine.scheduler.state.workers import Roster, Supervised
from elastic_mpi.store.journal.events import Journal

ANSWER_WITHIN = 0.1
MOVES_A_TICK = 200
_BEGUN = frozenset({"executing", "long-running", "memory", "error"})


@dataclass
class Retraction:
    asked_at: float
    target: WorkerState | None
    why: str
    barrier: int | None = None  # the number of the first one that was sent after it


class Retractions:
    def __init__(
        self,
        scheduler: Scheduler,
        sections: Sections,
        roster: Roster,
        assignments: Assignments,
        abandoned: AbandonedAttempts,
        requeue: Requeue,
        destinations: Carried[Mapping[Key, WorkerState]],
        journal: Journal,
        clock: Clock,
    ) -> None:
        self._scheduler, self._roster, self._assignments = scheduler, roster, assignments
        self._requeue, self._destinations = requeue, destinations
        self._abandoned, self._journal, self._clock = abandoned, journal, clock
        self._sections, self._barriers = sections, itertools.count(1)
        self._moves_unasked = works(Patch.SILENT_RECALL)
        self.unanswered: dict[Assignment, Retraction] = {}

    def ask(self, assignment: Assignment, target: WorkerState | None, why: str) -> None:
        """Without a `target`, the task is placed as if it were new."""
        if assignment.started_at is None and assignment not in self.unanswered:
            self._assignments.pin(assignment)
            self.unanswered[assignment] = Retraction(self._clock(), target, why)
            request = wire.recall(assignment.ts.key, _stimulus(assignment))
            self._scheduler.worker_send(assignment.ws.address, request)

    def ask_for_all(self, ws: WorkerState, why: str) -> None:
        for ts in list(ws.processing):
            self.ask(self._assignments.by_key[ts.key], None, why)

    def answered(self, key: Key, state: str | None, stimulus_id: str, **_: object) -> None:
        assignment = self._assignments.by_key.get(key)
        if assignment not in self.unanswered or stimulus_id != _stimulus(assignment):
            return
        recall = self.unanswered.pop(assignment)
        if state in _BEGUN and not self._abandoned.has_key(assignment.ws, key):
            self._assignments.start(assignment)
        else:
            self._move(assignment, recall)

    def tick(self, now: float) -> None:
        """A worker whose task holds the GIL cannot answer, so its rank is asked to bar it."""
        moved = 0
        barriers: dict[WorkerState, int] = {}
        for assignment, recall in list(self.unanswered.items()):
            if moved == MOVES_A_TICK:
                return
            ws = assignment.ws
            if not self._assignments.is_current(assignment) or assignment.started_at is not None:
                del self.unanswered[assignment]
            elif now - recall.asked_at <= ANSWER_WITHIN or not self._may_move_unasked(assignment):
                continue
            elif recall.barrier is None:
                recall.barrier = barriers[ws] = barriers.get(ws) or self._bar(ws)
            elif _cannot_begin(self._roster.supervised[ws], recall.barrier):
                self._move(assignment, self.unanswered.pop(assignment))
                moved += 1

    def _may_move_unasked(self, assignment: Assignment) -> bool:
        ws = assignment.ws
        if any(dts.who_has == {ws} for dts in assignment.ts.dependencies):
            return False  # it would wait for this worker anyway, which might yet change the input
        return self._moves_unasked and self._roster.has_rank(ws)

    def _bar(self, ws: WorkerState) -> int:
        entry, number = self._roster.supervised[ws], next(self._barriers)
        self._scheduler.worker_send(ws.address, {"op": wire.BARRIER, "number": number})
        self._sections.bar(entry.rank, Barrier(entry.identity.serial, number))
        return number

    def _move(self, assignment: Assignment, recall: Retraction) -> None:
        ts, stimulus_id = assignment.ts, _stimulus(assignment)
        with self._destinations.set_to({ts.key: recall.target} if recall.target else {}):
            self._requeue(ts, stimulus_id)
        self._scheduler.stimulus_queue_slots_maybe_opened(stimulus_id=stimulus_id)
        if not prefetch_depth(ts.prefix.duration_average, 0):  # quick tasks have no story to tell
            source = self._roster.place_of(assignment.ws).section
            target = self._roster.place_of(ts.processing_on).section if ts.processing_on else None
            if source != target:
                self._journal.record(
                    "moved", key=str(ts.key), source=source, target=target, why=recall.why
                )


def _cannot_begin(worker: Supervised, number: int) -> bool:
    """Whether it will read that barrier first, and all that it has begun is known here."""
    barred = worker.rank.barred
    if barred is None or barred.barrier.number < number:
        return False
    return barred.last_begun == worker.last_begun


def _stimulus(assignment: Assignment) -> str:
    return f"recall-{assignment.id}"
