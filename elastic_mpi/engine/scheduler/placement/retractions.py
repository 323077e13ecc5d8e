"""Takes a task back from a worker that has not begun it, and sends it elsewhere.

A worker whose task holds the GIL cannot answer, and its silence proves nothing, since it may be
slow or cut off. So a barrier follows the retraction, and the rank bars the worker through their
shared memory from beginning a task until it has read that. The rank also says which task began
last. Once the scheduler has heard of that one, the task can move, unless that worker alone has one
of its inputs.
"""

from __future__ import annotations

import itertools
from dataclasses import dataclass

from dask.typing import Key

from elastic_mpi.core.placement.pacing import prefetch_depth
from elastic_mpi.core.pool.messages import Barrier
from elastic_mpi.engine import wire
from elastic_mpi.engine.compat.probe import works
from elastic_mpi.engine.compat.uses import Patch
from elastic_mpi.engine.scheduler.placement.choice import bound_for
from elastic_mpi.engine.scheduler.shuffle.p2p import PoolShuffles
from elastic_mpi.engine.scheduler.state.assignments import AssignmentGroup
from elastic_mpi.engine.scheduler.state.pool import PoolState
from elastic_mpi.engine.scheduler.state.records import (
    TO_BE_REPLACED,
    Assignment,
    Stage,
    Withhold,
    WorkerRecord,
)

ANSWER_WITHIN = 0.1
MOVES_A_TICK = 200
_BEGUN = frozenset({"executing", "long-running", "memory", "error"})  # A worker has these states.
_WHY = {
    Withhold.DRAINING: "its section drains",
    Withhold.RESERVED: "its worker is reserved for a wide task",
    **dict.fromkeys(TO_BE_REPLACED, "its worker may be replaced"),
}


@dataclass
class Retraction:
    asked_at: float
    target: WorkerRecord | None
    why: str
    barrier: int | None = None  # This is the number of the first barrier that was sent after it.


class Retractions:
    def __init__(self, state: PoolState, p2p: PoolShuffles) -> None:
        self._state = state
        self._scheduler = state.scheduler
        self._p2p = p2p
        self._barriers = itertools.count(1)
        self._moves_unanswered = works(Patch.SILENT_RECALL)
        self.unanswered: dict[Assignment, Retraction] = {}
        self._with_prefetched: set[WorkerRecord] = set()
        state.events.worker_withheld.subscribe(self._ask_for_all)

    def ask(self, assignment: Assignment, target: WorkerRecord | None, why: str) -> None:
        """Ask for a task back. Without a target, it is then placed as if it were new."""
        if assignment.stage is Stage.SENT:
            self._state.assignments.mark_retracting(assignment)
            self.unanswered[assignment] = Retraction(self._state.clock(), target, why)
            request = wire.retract(assignment.task.key, _stimulus_of(assignment))
            self._scheduler.worker_send(assignment.worker.address, request)

    def mark_prefetched(self, assignment: Assignment) -> None:
        assignment.is_prefetched = True
        self._with_prefetched.add(assignment.worker)

    def prefetched_groups(self) -> dict[WorkerRecord, AssignmentGroup]:
        """Return the groups of movable tasks that may have prefetched ones among them."""
        # Only tasks without restrictions are queued, and so only they are prefetched.
        movable = self._state.assignments.movable
        self._with_prefetched = {w for w in self._with_prefetched if None in movable.get(w, ())}
        return {worker: movable[worker][None] for worker in self._with_prefetched}

    def _ask_for_all(self, worker: WorkerRecord, reason: Withhold) -> None:
        for assignment in self._state.assignments.on(worker):
            self.ask(assignment, None, _WHY[reason])

    def on_answer(self, key: Key, state: str | None, stimulus_id: str, **_: object) -> None:
        task = self._state.tasks.get(key)
        assignment = task.assignment if task else None
        if assignment not in self.unanswered or stimulus_id != _stimulus_of(assignment):
            return
        retraction = self.unanswered.pop(assignment)
        if state in _BEGUN and not assignment.worker.has_abandoned(key):
            self._state.assignments.mark_running(assignment)
        else:
            self._move(assignment, retraction)

    def tick(self) -> None:
        """Have ranks bar the workers that do not answer, as when a task holds the GIL."""
        now = self._state.clock()
        moved = 0
        barriers: dict[WorkerRecord, int] = {}
        for assignment, retraction in list(self.unanswered.items()):
            worker = assignment.worker
            if moved == MOVES_A_TICK:
                return
            if not assignment.is_current or assignment.stage is not Stage.RETRACTING:
                del self.unanswered[assignment]
            elif now - retraction.asked_at <= ANSWER_WITHIN or not self._may_bar(assignment):
                continue
            elif retraction.barrier is None:
                if worker not in barriers:
                    barriers[worker] = self._bar(worker)
                retraction.barrier = barriers[worker]
            elif _cannot_begin(worker, retraction.barrier):
                self._move(assignment, self.unanswered.pop(assignment))
                moved += 1

    def _may_bar(self, assignment: Assignment) -> bool:
        worker = assignment.worker
        if any(dts.who_has == {worker.ws} for dts in assignment.task.ts.dependencies):
            return False  # It would wait for this worker anyway, which might yet change the input.
        return self._moves_unanswered and worker.supervisor is not None

    def _bar(self, worker: WorkerRecord) -> int:
        assert worker.rank is not None
        number = next(self._barriers)
        self._scheduler.worker_send(worker.address, {"op": wire.BARRIER, "number": number})
        self._state.sections.bar(worker.rank, Barrier(worker.serial, number))
        return number

    def _move(self, assignment: Assignment, retraction: Retraction) -> None:
        task = assignment.task
        stimulus_id = _stimulus_of(assignment)
        self._state.assignments.mark_settled(assignment)
        with bound_for(task, retraction.target):
            self._p2p.requeue(task.ts, stimulus_id)
        if task.assignment and retraction.target and assignment.is_prefetched:
            self.mark_prefetched(task.assignment)
        self._state.place_waiting_tasks(stimulus_id)
        is_quick = prefetch_depth(task.ts.prefix.duration_average, 0) > 0
        source = assignment.worker.place.section
        target = task.assignment.worker.place.section if task.assignment else None
        # The moves of quick and prefetched tasks would only fill the journal.
        if source != target and not (is_quick or (assignment.is_prefetched and not target)):
            self._state.journal.record(
                "moved", key=str(task.key), source=source, target=target, why=retraction.why
            )


def _cannot_begin(worker: WorkerRecord, number: int) -> bool:
    """Return whether a worker will read that barrier first, and all that it has begun is known."""
    barred = worker.rank.barred if worker.rank else None
    if barred is None or barred.barrier.number < number:
        return False
    return barred.last_begun == worker.last_begun


def _stimulus_of(assignment: Assignment) -> str:
    return f"retract-{assignment.run_id}"
