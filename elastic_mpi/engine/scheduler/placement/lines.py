"""Has the tasks that have no worker and are not in Dask's queue, and tries them when it may help.

Dask would try every one of them whenever a worker joins. Here they wait in a line for each shortage
and kind, and only the first of each line is tried. A task that has moved on stays in its line until
it comes first there.
"""

from __future__ import annotations

import heapq
import itertools
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple

from distributed.collections import HeapSet
from distributed.scheduler import TaskState

from elastic_mpi.engine.scheduler.state.pool import PoolState
from elastic_mpi.engine.scheduler.state.records import Line, Shortage, TaskRecord

# The outputs of shuffles wait here. Which of them is next depends on the worker that has room.
OUTPUTS = Line(Shortage.ROOM, "outputs of shuffles")


class Shape(NamedTuple):
    """The kind of a wide task."""

    width: int
    same_node: bool
    kind: Hashable


class LineHead(NamedTuple):
    line: Line
    task: TaskRecord
    length: int


class Lines:
    def __init__(self, state: PoolState) -> None:
        self._scheduler = state.scheduler
        self._tasks = state.tasks
        self._budget = state.budget
        self._lines: dict[Shortage, dict[Line, HeapSet[TaskRecord]]] = {s: {} for s in Shortage}
        self._supplied: set[Shortage] = set()
        # This tries the next of the OUTPUTS, unless a task with the given priority comes first.
        self.place_output: Callable[[tuple[float, ...] | None, str], bool] = lambda *_: False
        state.events.task_forgotten.subscribe(self.discard)

    def add(self, task: TaskRecord, line: Line) -> None:
        if task.line != line:
            self.discard(task)
            lines = self._lines[line.shortage]
            if line not in lines:
                lines[line] = HeapSet(key=priority_of)
            lines[line].add(task)
            task.line = line

    def discard(self, task: TaskRecord) -> None:
        if line := task.line:
            task.line = None
            lines = self._lines[line.shortage]
            lines[line].discard(task)
            if not lines[line]:
                del lines[line]

    def has_any(self, shortage: Shortage) -> bool:
        return bool(self._lines[shortage])

    def contains(self, task: TaskRecord) -> bool:
        return task.line is not None and task in self._lines[task.line.shortage][task.line]

    def heads(self, shortage: Shortage) -> list[LineHead]:
        """Return the first task of each line with this shortage, the earliest first."""
        lines = self._lines[shortage]
        firsts = [(line, task) for line in list(lines) if (task := self._first(line))]
        heads = [LineHead(line, task, len(lines[line])) for line, task in firsts]
        return sorted(heads, key=lambda head: priority_of(head.task))

    def in_order(self, line: Line) -> Iterator[TaskRecord]:
        tasks = self._lines[line.shortage][line].sorted()
        return (task for task in tasks if task.ts.state == "no-worker")

    def next_for_a_thread(self) -> list[TaskState]:
        """Return the tasks that are next for a free thread, here or in Dask's queue."""
        shortages = filter(self.has_any, (Shortage.ROOM, Shortage.QUOTA, Shortage.TURN))
        firsts = [head.task.ts for shortage in shortages for head in self.heads(shortage)]
        queued = self._scheduler.queued
        return [*firsts, queued.peek()] if queued else firsts

    def note_supply(self, *shortages: Shortage) -> None:
        """Note that these shortages may have eased, so that `place_all` tries their lines."""
        self._supplied.update(shortages)

    def place_all(self, stimulus_id: str) -> None:
        """Place all that can be placed, for as long as this turn of the loop lasts."""
        self._try_lines(Shortage.TURN, stimulus_id)
        for shortage in (Shortage.WORKER, Shortage.QUOTA) if self._supplied else ():
            if shortage in self._supplied:
                self._try_lines(shortage, stimulus_id)
                if not self._budget.is_spent:
                    self._supplied.discard(shortage)
        if self._scheduler.idle_task_count:
            self._fill_free_threads(stimulus_id)

    def take_from_queue(self, ts: TaskState, stimulus_id: str) -> None:
        """Have Dask send a queued task. One that has been held meanwhile only leaves the queue."""
        finish: Any = "released" if self._tasks[ts].holds else "processing"
        self._scheduler.transitions({ts.key: finish}, stimulus_id)

    def _first(self, line: Line) -> TaskRecord | None:
        # In the middle of Dask's transitions this would drop a task that is not yet "no-worker".
        while tasks := self._lines[line.shortage].get(line):
            task = tasks.peek()
            if task.ts.state == "no-worker":
                return task
            self.discard(task)
        return None

    def _try_lines(self, shortage: Shortage, stimulus_id: str) -> None:
        for head in self.heads(shortage) if self._lines[shortage] else ():
            while self._try_first(head.line, stimulus_id):
                pass

    def _try_first(self, line: Line, stimulus_id: str) -> bool:
        """Return whether the first task has left the line. If not, nor would those behind it."""
        task = self._first(line)
        if task is None or self._budget.is_spent:
            return False
        self._scheduler.transitions({task.key: "processing"}, stimulus_id)
        return task.ts.state != "no-worker" or task.line != line

    def _fill_free_threads(self, stimulus_id: str) -> None:
        """Place the earliest task first, whether it is in one of these lines or in Dask's queue."""
        scheduler = self._scheduler
        order = itertools.count()
        heads = self.heads(Shortage.ROOM) if self._lines[Shortage.ROOM] else []
        heap = [
            (priority_of(head.task), next(order), head.line)
            for head in heads
            if head.line != OUTPUTS
        ]
        while scheduler.idle_task_count and not self._budget.is_spent:
            queued = scheduler.queued.peek() if scheduler.queued else None
            if OUTPUTS in self._lines[Shortage.ROOM]:
                rivals = [queued.priority or ()] if queued else []
                rivals += [heap[0][0]] if heap else []
                if self.place_output(min(rivals, default=None), stimulus_id):
                    continue
            if queued and not (heap and heap[0][0] < (queued.priority or ())):
                self.take_from_queue(queued, stimulus_id)
                if queued.state == "queued":
                    return
            elif not heap:
                return
            else:
                *_, line = heapq.heappop(heap)
                if self._try_first(line, stimulus_id) and (task := self._first(line)):
                    heapq.heappush(heap, (priority_of(task), next(order), line))


def priority_of(task: TaskRecord) -> tuple[float, ...]:
    return task.ts.priority or ()


def urgency_of(ts: TaskState) -> tuple[float, ...]:
    """Return the user's priority and the order of submission. The lowest goes first."""
    return (ts.priority or ())[:2]
