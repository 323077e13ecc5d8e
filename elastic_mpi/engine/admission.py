"""Moves tasks that wait on one worker to another that is free, such as one that has just joined.

This takes the place of Dask's work stealing, which runs once a second, counts threads but not
resources, and cannot take anything from a worker whose task holds the GIL.
"""

from __future__ import annotations

import itertools
import math
import time
from collections import Counter
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

from dask.typing import Key
from distributed.scheduler import TaskState, WorkerState

from elastic_mpi.core.pacing import free_slots, prefetch_depth, tasks_per_move, worth_moving
from elastic_mpi.engine.network import has_unread
from elastic_mpi.engine.runs import Run
from elastic_mpi.engine.shuffles import requeue
from elastic_mpi.engine.worker import FRESH_FOR

if TYPE_CHECKING:
    from elastic_mpi.engine.scheduler import PoolScheduler

# A worker reads its messages before it begins a task, unless it did within FRESH_FOR.
ANSWER_WITHIN = 2 * FRESH_FOR
STUCK_AFTER = 0.2  # a task with a free thread and all its inputs would have begun by now
TAKERS_COMPARED = 16
_BEGUN = frozenset({"executing", "long-running", "memory", "error"})


@dataclass(frozen=True)
class _Recall:
    asked_at: float
    target: WorkerState | None
    why: str


class Admission:
    def __init__(self, scheduler: PoolScheduler) -> None:
        self._scheduler = scheduler
        self._runs = scheduler.runs
        self._recalls: dict[Run, _Recall] = {}
        self.newcomers: set[WorkerState] = set()  # they have run nothing yet

    def recall_all(self, ws: WorkerState) -> None:
        for ts in list(ws.processing):
            self._recall(self._runs.by_key[ts.key], None, "its section drains")

    def answered(self, key: Key, state: str | None, stimulus_id: str, worker: str) -> None:
        run = self._runs.by_key.get(key)
        if run is None or run not in self._recalls or stimulus_id != _ticket(run):
            return
        recall = self._recalls.pop(run)
        if state in _BEGUN:
            self._runs.start(run)
        else:
            self._move(run, recall)

    def tick(self, now: float) -> None:
        scheduler = self._scheduler
        for run, recall in list(self._recalls.items()):
            if not self._runs.is_current(run) or run.started_at is not None:
                del self._recalls[run]
            elif now - recall.asked_at > ANSWER_WITHIN and self._is_silent(run.ws):
                self._move(run, self._recalls.pop(run))
        if self._runs.movable and scheduler.idle_task_count:
            self._balance(now)

    def _is_silent(self, ws: WorkerState) -> bool:
        """Our workers speak before they begin a task, so silence means that they have not."""
        scheduler = self._scheduler
        stream = scheduler.stream_comms[ws.address]
        return ws in scheduler.roster.seats and not has_unread(stream.comm)

    def recall_the_too_long(self) -> None:
        """A section's time can run short while a task waits there."""
        placement = self._scheduler.placement
        for ws, kinds in list(self._runs.movable.items()):
            for group in list(kinds.values()):
                ts = next(iter(group)).ts
                timed = placement.duration_of(ts) and ws in self._scheduler.running
                if timed and ws not in placement.eligible(ts):
                    for run in list(group):
                        self._recall(run, None, "its section has too little time left")

    def _balance(self, now: float) -> None:
        incoming = Counter(recall.target for recall in self._recalls.values())
        free = [ws for ws in self._scheduler.idle_task_count if _active(ws) < ws.nthreads]
        free = [ws for ws in free if not incoming[ws]]
        if not free:
            return
        leaving = Counter(run.ws for run in self._recalls)
        takers: dict[Hashable, list[WorkerState]] = {}
        taken: set[WorkerState] = set()
        for ws in sorted(self._runs.movable, key=_active, reverse=True):
            for kind, group in list(self._runs.movable[ws].items()):
                surplus = self._surplus(ws, group, leaving[ws], now)
                if surplus > 0:
                    if kind not in takers:
                        takers[kind] = self._takers(next(iter(group)).ts, free)
                    leaving[ws] += self._share_out(group, surplus, takers[kind], taken, now)
            if len(taken) == len(free):
                return

    def _surplus(self, ws: WorkerState, group: dict[Run, None], leaving: int, now: float) -> int:
        """How many of these tasks cannot begin where they are."""
        oldest = next(iter(group))
        over = [_active(ws) - ws.nthreads]
        for name, need in (oldest.ts.resource_restrictions or {}).items():
            if need > 0:
                over.append(math.ceil((ws.used_resources[name] - ws.resources.get(name, 0)) / need))
        if ws not in self._scheduler.running or self._is_stuck(oldest, now):
            return len(group)
        return min(len(group), max(over) - leaving)

    def _is_stuck(self, run: Run, now: float) -> bool:
        """Behind a task that holds the GIL, or one that must run alone."""
        ws = run.ws
        if now - run.sent_at < STUCK_AFTER or ws not in self._scheduler.roster.seats:
            return False
        unstarted = sum(map(len, self._runs.movable[ws].values()))
        has_inputs = not ws.needs_what or ws.needs_what.keys().isdisjoint(run.ts.dependencies)
        return has_inputs and _active(ws) > unstarted

    def _takers(self, ts: TaskState, free: list[WorkerState]) -> list[WorkerState]:
        placement = self._scheduler.placement
        eligible = placement.eligible(ts)
        return [
            ws for ws in free if ws in eligible and _slots(ws, ts) and placement.welcomes(ts, ws)
        ]

    def _share_out(
        self,
        group: dict[Run, None],
        surplus: int,
        takers: list[WorkerState],
        taken: set[WorkerState],
        now: float,
    ) -> int:
        scheduler, moved = self._scheduler, 0
        while moved < surplus and group:
            run = next(reversed(group))
            ts, source = run.ts, run.ws
            candidates = [
                ws for ws in itertools.islice(_untaken(takers, taken), TAKERS_COMPARED)
                if ws is not source and self._is_worth(run, ws, now)
            ]  # fmt: skip
            if not candidates:
                break
            target = min(candidates, key=lambda ws: scheduler.get_comm_cost(ts, ws))
            why = "a worker joined" if target in self.newcomers else "a worker was free"
            taken.add(target)
            self.newcomers.discard(target)
            slots, left = _slots(target, ts), surplus - moved
            each = (
                1 if ts.dependencies else tasks_per_move(scheduler._get_prefix_duration(ts.prefix))
            )
            count = max(min(slots, left), min(slots * each, left // 2))
            for run in list(itertools.islice(reversed(group), count)):
                self._recall(run, target, why)
            moved += count
        return moved

    def _is_worth(self, run: Run, target: WorkerState, now: float) -> bool:
        if target in self.newcomers or run.ws not in self._scheduler.running:
            return True
        transfer = self._scheduler.get_comm_cost(run.ts, target)
        return worth_moving(now - run.sent_at, run.ws.occupancy / run.ws.nthreads, transfer)

    def _recall(self, run: Run, target: WorkerState | None, why: str) -> None:
        if run.started_at is None and run not in self._recalls:
            self._runs.pin(run)
            self._recalls[run] = _Recall(time.monotonic(), target, why)
            request = {"op": "steal-request", "key": run.ts.key, "stimulus_id": _ticket(run)}
            self._scheduler.worker_send(run.ws.address, request)

    def _move(self, run: Run, recall: _Recall) -> None:
        scheduler, ts = self._scheduler, run.ts
        if recall.target:
            scheduler.placement.directed[ts.key] = recall.target
        try:
            requeue(scheduler, ts, _ticket(run))
        finally:
            scheduler.placement.directed.pop(ts.key, None)
        scheduler.stimulus_queue_slots_maybe_opened(stimulus_id=_ticket(run))
        if not prefetch_depth(ts.prefix.duration_average, 0):  # quick tasks have no story to tell
            places = scheduler.roster.place_of
            source = places(run.ws).section
            target = places(ts.processing_on).section if ts.processing_on else None
            if source != target:
                scheduler.pool.journal.record(
                    "moved", key=str(ts.key), source=source, target=target, why=recall.why
                )


def _ticket(run: Run) -> str:
    return f"recall-{run.id}"


def _active(ws: WorkerState) -> int:
    return len(ws.processing) - len(ws.long_running)


def _slots(ws: WorkerState, ts: TaskState) -> int:
    available = {name: total - ws.used_resources[name] for name, total in ws.resources.items()}
    return free_slots(ws.nthreads - _active(ws), ts.resource_restrictions or {}, available)


def _untaken(takers: list[WorkerState], taken: set[WorkerState]) -> Iterator[WorkerState]:
    while takers and takers[-1] in taken:
        takers.pop()
    return (ws for ws in reversed(takers) if ws not in taken)
