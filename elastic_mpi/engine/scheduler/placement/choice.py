"""Chooses a worker for a task when Dask's choice would be wrong, or would take too long.

In a large pool that holds for most tasks, as Dask would compare all workers for each.

A retry runs as far from its failures as a free worker allows: on another host, or else in another
job, or else on another rank. If all its failures were on one host, its last retry waits for such a
worker. For one on that same host, it usually waits only `RETRY_WAIT`.
"""

from __future__ import annotations

import contextlib
import functools
import math
import random
from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping
from typing import Any

from distributed.scheduler import TaskState, WorkerState

from elastic_mpi.core.failures.blame import FREE, Steering
from elastic_mpi.engine import wire
from elastic_mpi.engine.scheduler.placement.durations import too_short
from elastic_mpi.engine.scheduler.placement.lines import OUTPUTS, Lines, Shape
from elastic_mpi.engine.scheduler.placement.resources import ResourceIndex, ResourceQuotas
from elastic_mpi.engine.scheduler.placement.shuffle_outputs import ShuffleOutputs
from elastic_mpi.engine.scheduler.state.annotations import DURATION, RANKS, needs_one_node, width_of
from elastic_mpi.engine.scheduler.state.barriers import is_barrier
from elastic_mpi.engine.scheduler.state.pool import PoolState
from elastic_mpi.engine.scheduler.state.records import (
    Assignment,
    Hold,
    Line,
    Shortage,
    TaskRecord,
    Withhold,
    WorkerRecord,
)

FEW_WORKERS = 64  # Up to so many, it is quick to compare them all.
SHORTLIST = 8
# A retry waits this long for another job or rank of its host, whose task might never end.
RETRY_WAIT = 10.0


class WorkerChoice:
    def __init__(self, state: PoolState, lines: Lines, outputs: ShuffleOutputs) -> None:
        self._state = state
        self._scheduler = state.scheduler
        self._workers = state.workers
        self._lines = lines
        self._outputs = outputs
        self._resources = ResourceIndex(state)
        self._quotas = ResourceQuotas(state)
        self._with_a_free_thread: set[WorkerState] = set()
        state.events.task_unheld.subscribe(self._place_again)
        state.events.worker_leaving.subscribe(self._on_worker_leaving)

    # What is known of tasks

    def is_special(self, task: TaskRecord) -> bool:
        """Return whether Dask must neither queue a task nor choose its worker."""
        return self._has_own_needs(task) or self._outputs.applies_to(task)

    def _has_own_needs(self, task: TaskRecord) -> bool:
        if task.holds or task.orphan or task.destination or task.steering is not FREE:
            return True
        annotations = task.ts.annotations
        return bool(annotations and (DURATION in annotations or RANKS in annotations))

    def kind_of(self, task: TaskRecord) -> Hashable:
        """Return a value that is equal for tasks that may run on the same workers."""
        ts = task.ts
        if task.steering is not FREE or (ts.processing_on and width_of(ts)):
            return task
        duration = self._state.limits.declared_duration(task)
        return restrictions_of(ts) if duration is None else (duration, restrictions_of(ts))

    def steer(self, task: TaskRecord, steering: Steering) -> None:
        """Set how a task with failed attempts is to be placed."""
        was_alone = task.steering.alone
        task.steering = FREE if steering == FREE else steering
        worker = task.assignment.worker if task.assignment else None
        if was_alone and not steering.alone and worker and worker.supervisor:
            self._scheduler.worker_send(worker.address, wire.end_isolation(task.key))
        if steering.held:
            self._state.tasks.hold(task, Hold.VERDICT)
        elif Hold.VERDICT in task.holds:
            self._state.tasks.unhold(task, Hold.VERDICT)
        elif not task.holds:
            self._place_again(task)

    def _place_again(self, task: TaskRecord) -> None:
        ts = task.ts
        if ts.state == "no-worker":
            # Only through "released" does a task get back into Dask's queue.
            is_for_queue = self._scheduler.is_rootish(ts) and not is_barrier(ts)
            finish: Any = "released" if is_for_queue else "processing"
            self._scheduler.transitions({task.key: finish}, "steer")

    # What is known of workers

    def on_worker_available(self, ws: WorkerState) -> None:
        """Hear that a worker has joined, is running again, or has new resources."""
        self._resources.update(ws)
        self._lines.note_supply(Shortage.WORKER, Shortage.QUOTA)

    def on_load_changed(self, worker: WorkerRecord) -> None:
        """Hear that a worker has got, begun or finished a task."""
        ws = worker.ws
        has_room = ws in self._scheduler.idle_task_count
        if has_room and len(ws.processing) - len(ws.long_running) < ws.nthreads:
            self._with_a_free_thread.add(ws)
        else:
            self._with_a_free_thread.discard(ws)
        if self._quotas.reopen_if_low(worker) or (has_room and ws.resources):
            self._lines.note_supply(Shortage.QUOTA)

    def _on_worker_leaving(self, worker: WorkerRecord, _was_expected: bool) -> None:
        self._resources.remove(worker.ws)
        self._quotas.reopen(worker, list(worker.refill_at))
        self._with_a_free_thread.discard(worker.ws)

    # Choosing

    def suits_dask(self, task: TaskRecord) -> bool:
        """Return whether Dask would choose well, and without a walk over many workers."""
        ts = task.ts
        running = self._scheduler.running
        if self.is_special(task) or self._state.budget.is_spent or self._quotas.applies_to(ts):
            return False
        if len(running) <= FEW_WORKERS or ts.worker_restrictions:
            return True
        holders = running & _holders_of_inputs(ts)
        return 0 < len(holders) <= FEW_WORKERS and not (ts.actor or ts.resource_restrictions)

    def approves(self, task: TaskRecord, ws: WorkerState) -> bool:
        """Return whether Dask's own choice of a worker can stand."""
        worker = self._workers[ws]
        return not (worker.is_reserved or worker.blocks(task.key))

    def choose(self, task: TaskRecord) -> WorkerState | None:
        """Return a task's worker. Without one it is in a line, or held."""
        if task.orphan:
            return None if self._waits_for_a_turn(task) else task.orphan.worker.ws
        if task.holds:
            self._lines.discard(task)
            return None
        if width := width_of(task.ts):
            return self._leader_for(task, width)
        target = task.destination
        if target and target.ws in self._scheduler.running and not target.is_reserved:
            return target.ws
        if not self._has_own_needs(task) and self._outputs.applies_to(task):
            self._lines.add(task, OUTPUTS)
            self._outputs.add(task)
            return None
        return None if self._waits_for_a_turn(task) else self._best_for(task)

    def _leader_for(self, task: TaskRecord, width: int) -> WorkerState | None:
        if task.destination:
            self._lines.discard(task)
            return task.destination.ws
        shape = Shape(width, needs_one_node(task.ts), self.kind_of(task))
        self._lines.add(task, Line(Shortage.RANKS, shape))
        return None

    def _waits_for_a_turn(self, task: TaskRecord) -> bool:
        waits = self._state.budget.is_spent and not task.ts.actor
        if waits:
            self._lines.add(task, Line(Shortage.TURN, None))
        return waits

    def _best_for(self, task: TaskRecord) -> WorkerState | None:
        self._state.budget.spend()
        workers = self._valid_for(task.ts)
        if workers and self._quotas.applies_to(task.ts) and not self.is_special(task):
            return self._best_within_quota(task, workers)
        shortage = Shortage.WORKER
        duration = self._state.limits.declared_duration(task)
        if duration is not None or not workers.isdisjoint(self._reserved):
            shortage = Shortage.ROOM
            with_room = workers & self._scheduler.idle_task_count
            workers = with_room and with_room.difference(*too_short(self._state, task, workers))
        if workers:
            return self._best_of(task, workers)
        # Durations within a fifth of each other share a line, so that lines stay few.
        kind = restrictions_of(task.ts), duration and round(4 * math.log2(duration))
        self._lines.add(task, Line(shortage, kind))
        return None

    def _best_within_quota(self, task: TaskRecord, workers: set[WorkerState]) -> WorkerState | None:
        kind = self.kind_of(task)
        takers = self._quotas.takers(task.ts, kind, workers) - self._reserved
        if not takers:
            self._lines.add(task, Line(Shortage.QUOTA, kind))
            return None
        ws = self._best_of(task, takers)
        self._quotas.charge(task.ts, kind, self._workers[ws])
        return ws

    def _best_of(self, task: TaskRecord, workers: set[WorkerState]) -> WorkerState:
        shortlist = self._shortlist(task.ts, self._preferred(task, workers))
        return min(shortlist, key=functools.partial(self._scheduler.worker_objective, task.ts))

    def _preferred(self, task: TaskRecord, workers: set[WorkerState]) -> set[WorkerState]:
        """Narrow the workers to those that nothing speaks against, if there are any."""
        occupied = {attempt.worker for attempt in self._state.abandoned}
        if blocked := {worker.ws for worker in occupied if worker.blocks(task.key)}:
            workers = workers - blocked or workers
        for avoided in self._to_avoid(task):
            elsewhere = workers - avoided
            has_room = not elsewhere.isdisjoint(self._scheduler.idle_task_count)
            if has_room or (elsewhere and task.steering.insist):
                workers = elsewhere
                break
        if task.steering.alone:
            empty = {ws for ws in workers & self._with_a_free_thread if not ws.processing}
            workers = empty or workers
        return workers

    def _to_avoid(self, task: TaskRecord) -> Iterator[set[WorkerState]]:
        """Yield the workers near a task's failures, as ever smaller sets.

        A fault may lie with a host, with a job on any host, or with one rank.
        """
        steering = task.steering
        if not (steering.avoid_hosts or steering.avoid_sections):
            return
        on_hosts = _union(self._workers.on_host, steering.avoid_hosts)
        in_sections = _union(self._workers.in_section, steering.avoid_sections)
        yield from (on_hosts | in_sections, on_hosts, in_sections)
        yield {
            worker.ws
            for worker in self._workers.of(in_sections)
            if worker is task.last_worker
            or (worker.place.section, worker.place.rank) in steering.avoid_ranks
        }

    def _shortlist(self, ts: TaskState, workers: set[WorkerState]) -> Collection[WorkerState]:
        """Out of many workers, take a few that have the task's inputs and a few of the idlest."""
        if len(workers) <= FEW_WORKERS:
            return workers
        with_room = self._scheduler.idle_task_count
        least_busy = workers & self._with_a_free_thread or workers & with_room or workers
        return [*_sample(workers & _holders_of_inputs(ts)), *_sample(least_busy)]

    @property
    def _reserved(self) -> set[WorkerState]:
        return self._workers.withheld[Withhold.RESERVED]

    # Where a task could be moved

    def eligible(self, task: TaskRecord) -> set[WorkerState]:
        """Return the running workers that may have a task. The caller must not change the set."""
        workers = self._valid_for(task.ts)
        lacking_time = too_short(self._state, task, workers)
        return workers.difference(*lacking_time) if lacking_time else workers

    def _valid_for(self, ts: TaskState) -> set[WorkerState]:
        workers = self._resources.valid_workers(ts)
        if workers is None or (not workers and ts.loose_restrictions):
            return self._scheduler.running
        return workers

    def welcoming(self, assignment: Assignment, free: list[WorkerRecord]) -> list[WorkerRecord]:
        """Return those of these workers to which a move would agree with the task's past."""
        task = assignment.task
        if width_of(task.ts):
            return []
        eligible = self.eligible(task)
        avoided = self._nearer_to_failures(assignment)
        return [
            worker
            for worker in free
            if worker.ws in eligible
            and worker.ws not in avoided
            and not worker.blocks(task.key)
            and self._may_share(task, worker)
        ]

    def _nearer_to_failures(self, assignment: Assignment) -> set[WorkerState]:
        """Return the workers that are nearer than its own to where a task has failed.

        After a wait, only those of a failed host still count, and those where other tasks fail too.
        """
        task = assignment.task
        here = assignment.worker
        nearer = next((each for each in self._to_avoid(task) if here.ws not in each), set())
        if not nearer or self._state.clock() - assignment.sent_at < RETRY_WAIT:
            return nearer
        bad_hosts = task.steering.avoid_hosts
        hosts = () if here.place.host in bad_hosts else bad_hosts
        return {w.ws for w in self._workers.of(nearer) if w.is_suspect or w.place.host in hosts}

    def _may_share(self, task: TaskRecord, worker: WorkerRecord) -> bool:
        others = self._state.tasks.of(worker.ws.processing)
        return not others or not any(each.steering.alone for each in (task, *others))


@contextlib.contextmanager
def bound_for(task: TaskRecord, worker: WorkerRecord | None) -> Iterator[None]:
    """Have a task go to this worker, if Dask places it within the block."""
    task.destination = worker
    try:
        yield
    finally:
        task.destination = None


def _holders_of_inputs(ts: TaskState) -> set[WorkerState]:
    return set[WorkerState]().union(*(dts.who_has or () for dts in ts.dependencies))


def _union(index: Mapping[str, set[WorkerState]], names: Iterable[str]) -> set[WorkerState]:
    return set[WorkerState]().union(*(index.get(name, ()) for name in names))


def _sample(workers: set[WorkerState]) -> list[WorkerState]:
    return random.sample(list(workers), min(len(workers), SHORTLIST))


def restrictions_of(ts: TaskState) -> Hashable:
    if not (ts.resource_restrictions or ts.worker_restrictions or ts.host_restrictions):
        return None
    return (
        frozenset((ts.resource_restrictions or {}).items()),
        frozenset(ts.worker_restrictions or ()),
        frozenset(ts.host_restrictions or ()),
        ts.loose_restrictions,
    )
