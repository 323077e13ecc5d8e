"""Carries out the plans of `core/placement/reservations.py`.

A wide task's ranks are withheld from other tasks from its claim on them until its attempt ends.
"""

from __future__ import annotations

from collections.abc import Iterator
from itertools import chain, islice
from typing import Any

import msgspec

from elastic_mpi.core.placement import reservations
from elastic_mpi.core.placement.reservations import RankRequest, Ranks, RequestKind
from elastic_mpi.core.pool.sections import Rank
from elastic_mpi.engine import wire
from elastic_mpi.engine.scheduler.placement.choice import bound_for
from elastic_mpi.engine.scheduler.placement.lines import Lines, priority_of
from elastic_mpi.engine.scheduler.placement.rank_candidates import SHAPES_EXAMINED, RankCandidates
from elastic_mpi.engine.scheduler.state.annotations import width_of
from elastic_mpi.engine.scheduler.state.pool import PoolState
from elastic_mpi.engine.scheduler.state.records import (
    Assignment,
    RankGroup,
    Shortage,
    TaskRecord,
    Withhold,
    WorkerRecord,
)

STIMULUS = "reservations"
RANKS_PLANNED_A_SECOND = 20_000


class Reservations:
    def __init__(self, state: PoolState, lines: Lines, candidates: RankCandidates) -> None:
        self._state = state
        self._workers = state.workers
        self._lines = lines
        self._candidates = candidates
        self._groups: list[RankGroup] = []
        self._group_of: dict[Rank, RankGroup] = {}
        self._reserved: set[Rank] = set()
        self._first_in_line: TaskRecord | None = None
        self._first_since = 0.0
        self._plan_due = 0.0
        state.events.worker_joined.subscribe(self._on_worker_joined)
        state.events.worker_rejoined.subscribe(self._on_worker_rejoined)

    def group_of(self, rank: Rank) -> RankGroup | None:
        return self._group_of.get(rank)

    def group_running(self, assignment: Assignment) -> RankGroup | None:
        group = assignment.worker.rank_group
        return group if group and group.attempt_id == assignment.run_id else None

    def bind(self, assignment: Assignment) -> dict[str, Any] | None:
        """Tie a task that is being sent to its group. Describe a new group for the worker."""
        group = assignment.worker.rank_group
        if group is None or group.key != assignment.task.key:
            return None
        assignment.task.threads = group.total_threads
        if group.attempt_id is not None:
            return None
        group.attempt_id = assignment.run_id
        numbers = [rank.hello.rank for rank in group.ranks]
        return {"ranks": numbers, "slots": msgspec.to_builtins(group.slots)}

    def finish(self, group: RankGroup) -> None:
        """Free a group's ranks although its outcome has yet to be believed."""
        group.is_done = True

    def tick(self) -> None:
        if not (self._reserved or self._groups or self._lines.has_any(Shortage.RANKS)):
            self._first_in_line = None
            return
        for group in [group for group in self._groups if not self._goes_on(group)]:
            self._dissolve(group)
        for group in self._groups:
            self._add_late_ranks(group)
        now = self._state.clock()
        is_small = len(self._state.scheduler.workers) < RANKS_PLANNED_A_SECOND / 100
        if now >= self._plan_due or is_small:
            self._plan(now)

    def _on_worker_joined(self, worker: WorkerRecord) -> None:
        if worker.supervisor in self._reserved:
            self._workers.withhold(worker, Withhold.RESERVED)

    def _on_worker_rejoined(self, worker: WorkerRecord, holdings: wire.Holdings) -> None:
        for key, run_id, numbers in holdings["rank_groups"]:
            threads = len(numbers) * worker.ws.nthreads
            group = RankGroup(key, worker, [], threads, attempt_id=run_id, absent=set(numbers))
            self._add(group)
            self._add_late_ranks(group)

    def _plan(self, now: float) -> None:
        requests = dict(islice(self._requests(), SHAPES_EXAMINED))
        first = next(iter(requests), None)
        if first is not self._first_in_line:
            self._first_in_line = first
            self._first_since = now
        ranks_planned = len(requests) * len(self._state.scheduler.workers)
        self._plan_due = now + ranks_planned / RANKS_PLANNED_A_SECOND

        in_use = {rank: group.priority for rank, group in self._group_of.items()}
        ranks = Ranks(self._idle_ranks() if requests else set(), self._reserved, in_use)
        waited = now - self._first_since
        plan = reservations.plan(requests.values(), ranks, self._first_narrow(), waited)
        groups = {task: self._form_group(task, ranks) for task, ranks in plan.starts}
        self._reserve(plan.withheld | self._group_of.keys())
        for task, group in groups.items():
            with bound_for(task, group.leader):
                self._state.scheduler.transitions({task.key: "processing"}, STIMULUS)

    def _first_narrow(self) -> tuple[float, ...] | None:
        """Return the earliest priority among narrow tasks that wait for a thread.

        Those on a worker count too, or taking them back would overturn the plan.
        """
        unbegun = (assignment.task.ts for assignment in self._state.assignments.unbegun)
        waiting = chain(self._lines.next_for_a_thread(), unbegun)
        return min(
            (ts.priority for ts in waiting if ts.priority and not width_of(ts)), default=None
        )

    def _requests(self) -> Iterator[tuple[TaskRecord, RequestKind[Rank, TaskRecord]]]:
        """Yield each kind of wide task that fits somewhere, with its first task."""
        for shape, head in self._candidates.waiting():
            if sections := self._candidates.sections_for(head.task, shape):
                tasks = self._lines.in_order(head.line)
                requests = (RankRequest(task, task.ts.priority) for task in tasks)
                yield head.task, RequestKind(shape.width, shape.same_node, sections, requests)

    def _idle_ranks(self) -> set[Rank]:
        # A task that has seceded uses no core.
        running = self._state.scheduler.running
        idle = self._workers.of(ws for ws in running if len(ws.processing) == len(ws.long_running))
        free = (each for each in idle if not (each.abandoned_threads or each.runs_an_orphan))
        return {rank for worker in free if (rank := worker.supervisor)}

    def _form_group(self, task: TaskRecord, ranks: list[Rank]) -> RankGroup:
        workers = list(filter(None, map(self._workers.supervised_by, ranks)))
        slots = tuple(w.identity.slot for w in workers if w.identity and w.identity.slot)
        threads = sum(worker.ws.nthreads for worker in workers)
        group = RankGroup(task.key, workers[0], ranks, threads, priority_of(task), slots)
        self._add(group)
        return group

    def _add(self, group: RankGroup) -> None:
        self._groups.append(group)
        group.leader.rank_group = group
        self._group_of |= dict.fromkeys(group.ranks, group)

    def _dissolve(self, group: RankGroup) -> None:
        self._groups.remove(group)
        group.leader.rank_group = None
        for rank in group.ranks:
            self._group_of.pop(rank, None)

    def _goes_on(self, group: RankGroup) -> bool:
        is_sent = self._state.assignments.current(group.key, group.attempt_id)
        is_abandoned = self._state.abandoned.get(group.attempt_id)
        return not group.is_done and bool(
            is_sent or is_abandoned or group.leader.has_brought(group.key)
        )

    def _add_late_ranks(self, group: RankGroup) -> None:
        """Reserve those ranks of a group from the last coordinator that have come by now."""
        leader = group.leader.supervisor
        if group.absent and leader:
            come = [r for r in leader.section.ranks.values() if r.hello.rank in group.absent]
            group.ranks += come
            group.absent -= {rank.hello.rank for rank in come}
            self._group_of |= dict.fromkeys(come, group)
            self._reserve(self._reserved.union(come))

    def _reserve(self, ranks: set[Rank]) -> None:
        """Replace the set of reserved ranks."""
        before = self._reserved
        self._reserved = ranks
        for worker in filter(None, map(self._workers.supervised_by, ranks - before)):
            self._workers.withhold(worker, Withhold.RESERVED)
        for worker in filter(None, map(self._workers.supervised_by, before - ranks)):
            self._workers.restore(worker, Withhold.RESERVED)
        if before - ranks:
            self._state.place_waiting_tasks(STIMULUS)
