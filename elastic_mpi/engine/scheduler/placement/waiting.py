"""Where tasks wait that have no worker and are not in Dask's queue, and when each is tried again.

Dask would try every one of them whenever a worker joins.
"""

from __future__ import annotations

import heapq
import itertools
from collections.abc import Hashable

from distributed import Scheduler
from distributed.scheduler import TaskState

from elastic_mpi.engine.scheduler.state.loop_budget import LoopBudget
from elastic_mpi.engine.scheduler.state.queues import TaskQueues


class WaitingTasks:
    def __init__(self, scheduler: Scheduler, turns: LoopBudget) -> None:
        self._scheduler, self._turns = scheduler, turns
        self.for_a_turn = TaskQueues[Hashable]()  # of the event loop
        self.for_a_worker = TaskQueues[Hashable]()  # as none may have them
        self.for_room = TaskQueues[
            Hashable
        ]()  # in a section with time enough, or beside wide tasks
        self.for_a_ration = TaskQueues[
            Hashable
        ]()  # as all workers with their resources have enough
        self._all = self.for_a_turn, self.for_a_worker, self.for_room, self.for_a_ration
        self._a_worker_came = self._a_ration_is_due = False

    def add(self, ts: TaskState, lines: TaskQueues[Hashable], kind: Hashable = None) -> None:
        for other in self._all:
            if other is not lines:
                other.discard(ts)
        lines.add(ts, kind)

    def discard(self, ts: TaskState) -> None:
        for lines in self._all:
            lines.discard(ts)

    def worker_came(self) -> None:
        self._a_worker_came = self._a_ration_is_due = True

    def ration_is_due(self) -> None:
        self._a_ration_is_due = True

    def firsts(self) -> list[TaskState]:
        """Of the tasks that wait for room or their turn, here or in Dask's queue."""
        queued = self._scheduler.queued
        placeable = self.for_room, self.for_a_ration, self.for_a_turn
        ours = [head.ts for lines in placeable for head in lines.heads()]
        return [*ours, queued.peek()] if queued else ours

    def offer(self, stimulus_id: str) -> None:
        """Place all that can be placed, for as long as this turn lasts."""
        if self.for_a_turn:
            self._try_all(self.for_a_turn, stimulus_id)
        if self._a_worker_came:
            self._try_all(self.for_a_worker, stimulus_id)
            self._a_worker_came = self._turns.is_spent
        if self._a_ration_is_due:
            self._try_all(self.for_a_ration, stimulus_id)
            self._a_ration_is_due = self._turns.is_spent
        if self._scheduler.idle_task_count:
            self._fill_the_room(stimulus_id)

    def _try_all(self, lines: TaskQueues[Hashable], stimulus_id: str) -> None:
        for head in lines.heads():
            while (ts := lines.first(head.kind)) and self._moves_on(ts, lines, stimulus_id):
                pass

    def _fill_the_room(self, stimulus_id: str) -> None:
        """The earliest task first, whether it is in one of our lines or in Dask's queue."""
        scheduler, lines, order = self._scheduler, self.for_room, itertools.count()
        heads = [(h.ts.priority or (), next(order), h.kind) for h in lines.heads()] if lines else []
        while scheduler.idle_task_count and not self._turns.is_spent:
            queued = scheduler.queued.peek() if scheduler.queued else None
            if queued and not (heads and heads[0][0] < (queued.priority or ())):
                scheduler.transitions({queued.key: "processing"}, stimulus_id)
                if queued.state == "queued":
                    return
            elif not heads:
                return
            else:
                *_, kind = heapq.heappop(heads)
                has_moved = (ts := lines.first(kind)) and self._moves_on(ts, lines, stimulus_id)
                if has_moved and (ts := lines.first(kind)):
                    heapq.heappush(heads, (ts.priority or (), next(order), kind))

    def _moves_on(self, ts: TaskState, lines: TaskQueues[Hashable], stimulus_id: str) -> bool:
        """If it stays, so would those behind it."""
        if self._turns.is_spent:
            return False
        kind = lines.kinds[ts]
        self._scheduler.transitions({ts.key: "processing"}, stimulus_id)
        return ts.state != "no-worker" or ts not in lines.kinds or lines.kinds[ts] != kind
