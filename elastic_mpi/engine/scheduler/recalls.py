"""Takes a task back from a worker that has not begun it, and sends it elsewhere."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from dask.typing import Key
from distributed import Scheduler
from distributed.scheduler import WorkerState

from elastic_mpi.core.pacing import prefetch_depth
from elastic_mpi.engine import wire
from elastic_mpi.engine.carried import Carried
from elastic_mpi.engine.comm.network import has_unread
from elastic_mpi.engine.compat.probe import works
from elastic_mpi.engine.compat.uses import Patch
from elastic_mpi.engine.keeping.shuffles import Requeue
from elastic_mpi.engine.scheduler.abandoned import AbandonedAttempts
from elastic_mpi.engine.scheduler.assignments import Assignment, Assignments
from elastic_mpi.engine.scheduler.roster import Roster
from elastic_mpi.engine.scheduler.sections import Clock
from elastic_mpi.store.journal import Journal

ANSWER_WITHIN = 2 * wire.FRESH_FOR
MOVES_A_TICK = 200
_BEGUN = frozenset({"executing", "long-running", "memory", "error"})


@dataclass(frozen=True)
class Recall:
    asked_at: float
    target: WorkerState | None
    why: str


class Recalls:
    def __init__(
        self,
        scheduler: Scheduler,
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
        self._trusts_silence = works(Patch.SILENT_RECALL)
        self.unanswered: dict[Assignment, Recall] = {}

    def ask(self, assignment: Assignment, target: WorkerState | None, why: str) -> None:
        """Without a `target`, the task is placed as if it were new."""
        if assignment.started_at is None and assignment not in self.unanswered:
            self._assignments.pin(assignment)
            self.unanswered[assignment] = Recall(self._clock(), target, why)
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
        moved = 0
        for assignment, recall in list(self.unanswered.items()):
            if moved == MOVES_A_TICK:
                return
            if not self._assignments.is_current(assignment) or assignment.started_at is not None:
                del self.unanswered[assignment]
            elif now - recall.asked_at > ANSWER_WITHIN and self._may_move_unasked(assignment):
                self._move(assignment, self.unanswered.pop(assignment))
                moved += 1

    def _may_move_unasked(self, assignment: Assignment) -> bool:
        """Our workers speak before they begin a task, so silence means that they have not."""
        ws = assignment.ws
        if any(dts.who_has == {ws} for dts in assignment.ts.dependencies):
            return False  # it would wait for this worker anyway, which might yet change the input
        entry = self._roster.supervised.get(ws)
        if not (self._trusts_silence and entry and entry.identity.announces_first):
            return False
        return not has_unread(self._scheduler.stream_comms[ws.address].comm)

    def _move(self, assignment: Assignment, recall: Recall) -> None:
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


def _stimulus(assignment: Assignment) -> str:
    return f"recall-{assignment.id}"
