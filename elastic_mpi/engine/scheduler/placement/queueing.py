"""Chooses the worker for the next task in Dask's queue, or the next output of a shuffle.

It also sends quick tasks ahead.
"""

from __future__ import annotations

from distributed.scheduler import TaskState, WorkerState

from elastic_mpi.core.placement.pacing import prefetch_depth
from elastic_mpi.engine.compat.probe import works
from elastic_mpi.engine.compat.uses import Patch
from elastic_mpi.engine.scheduler.placement.choice import FEW_WORKERS, WorkerChoice, bound_for
from elastic_mpi.engine.scheduler.placement.lines import OUTPUTS, Lines, urgency_of
from elastic_mpi.engine.scheduler.placement.retractions import Retractions
from elastic_mpi.engine.scheduler.placement.shuffle_outputs import ShuffleOutputs
from elastic_mpi.engine.scheduler.placement.stretches import Priority
from elastic_mpi.engine.scheduler.state.assignments import AssignmentGroup
from elastic_mpi.engine.scheduler.state.pool import PoolState
from elastic_mpi.engine.scheduler.state.records import Assignment

# A prefetched task that has not begun by then is behind one that was not as quick as its kind.
OVERDUE_AFTER = 0.1


class Queueing:
    def __init__(
        self,
        state: PoolState,
        lines: Lines,
        choice: WorkerChoice,
        retractions: Retractions,
        outputs: ShuffleOutputs,
    ) -> None:
        self._state = state
        self._scheduler = state.scheduler
        self._lines = lines
        self._choice = choice
        self._retractions = retractions
        self._outputs = outputs
        self._prefetches = works(Patch.PREFETCH)
        self._chooses = works(Patch.QUEUE_CHOICE)
        # While it is set, this worker gets the next task in the queue.
        self.prefetcher: WorkerState | None = None
        self._emptiest: list[WorkerState] = []
        self._least_load = 0.0
        lines.place_output = self._place_output

    @property
    def must_wait(self) -> bool:
        """Return whether tasks stay in the queue until the next turn of the loop."""
        return self._state.budget.is_spent and not self.prefetcher

    def choose(self) -> WorkerState | None:
        """Return the worker for the next task, or None to leave the choice to Dask."""
        return self.prefetcher or (self._least_loaded() if self._chooses else None)

    def _place_output(self, rival: Priority | None, stimulus_id: str) -> bool:
        """Try the next output for a worker with room, and return whether there was one."""
        ws = self._least_loaded() or min(self._scheduler.idle_task_count, key=_load)
        worker = self._state.workers[ws]
        task = self._outputs.take(worker, rival)
        if task and task.ts.state == "no-worker" and task.line == OUTPUTS:
            self._lines.discard(task)
            with bound_for(task, worker):
                self._scheduler.transitions({task.key: "processing"}, stimulus_id)
        return task is not None

    def _least_loaded(self) -> WorkerState | None:
        """Choose as Dask does, but without a walk over all workers for each task."""
        with_room = self._scheduler.idle_task_count
        while self._emptiest:
            ws = self._emptiest.pop()
            if ws in with_room and _load(ws) <= self._least_load:
                return ws
        if len(with_room) < FEW_WORKERS:
            return None
        self._least_load = min(map(_load, with_room))
        self._emptiest = [ws for ws in with_room if _load(ws) == self._least_load]
        return self._emptiest.pop()

    def prefetch(self, done: Assignment, seconds: float) -> None:
        """Give a worker that has finished a quick task more of that kind than Dask would."""
        if not (self._scheduler.queued and self._prefetches):
            return
        ws = done.worker.ws
        ts = done.task.ts
        duration = max(seconds, ts.prefix.duration_average)
        depth = prefetch_depth(duration, ts.nbytes + done.sent_bytes) * ws.nthreads
        if 2 * len(ws.processing) >= depth or done.worker.withheld:
            return
        if ws not in self._scheduler.running:
            return
        self.prefetcher = ws
        try:
            while len(ws.processing) < depth and (sent := self._send_next_like(ts)):
                if sent.sent_bytes > done.sent_bytes:
                    per_thread = prefetch_depth(duration, ts.nbytes + sent.sent_bytes)
                    depth = min(depth, per_thread * ws.nthreads)
        finally:
            self.prefetcher = None
        self._scheduler.check_idle_saturated(ws)

    def _send_next_like(self, model: TaskState) -> Assignment | None:
        queued = self._scheduler.queued
        if not queued or queued.peek().prefix is not model.prefix:
            return None
        task = self._state.tasks[queued.peek()]
        self._lines.take_from_queue(task.ts, "prefetch")
        if task.assignment:
            self._retractions.mark_prefetched(task.assignment)
        return task.assignment

    def retract_overtaken(self) -> None:
        """Take back the prefetched tasks that keep a more urgent one waiting for their threads."""
        groups = self._retractions.prefetched_groups()
        for ts in self._lines.next_for_a_thread() if groups else ():
            urgency = urgency_of(ts)
            behind = [w for w in groups if groups[w] and _least_urgent_end(groups[w]) > urgency]
            eligible = self._choice.eligible(self._state.tasks[ts]) if behind else set()
            for worker in behind:
                if worker.ws in eligible:
                    self._retract_less_urgent(groups[worker], urgency)

    def _retract_less_urgent(self, group: AssignmentGroup, urgency: tuple[float, ...]) -> None:
        overdue = self._state.clock() - OVERDUE_AFTER
        for each in list(group):
            if (
                each.is_prefetched
                and each.sent_at <= overdue
                and urgency_of(each.task.ts) > urgency
            ):
                self._retractions.ask(each, None, "a more urgent task came")


def _least_urgent_end(group: AssignmentGroup) -> tuple[float, ...]:
    """Judge a worker's tasks by the oldest and the newest, since they were sent in order."""
    return max(urgency_of(next(each).task.ts) for each in (iter(group), reversed(group)))


def _load(ws: WorkerState) -> float:
    return len(ws.processing) / ws.nthreads
