"""Places the outputs of shuffles through files, and tells a worker which to read ahead for.

Dask's queue would deal neighbouring outputs to different workers. So they wait in a line of their
own, and a worker with a free thread gets the next one of its stretch.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, field

from dask.typing import Key
from distributed.scheduler import TaskState

from elastic_mpi.core.results.cost import SMALL
from elastic_mpi.engine.scheduler.placement.lines import priority_of
from elastic_mpi.engine.scheduler.placement.stretches import (
    Lengths,
    Priority,
    Stretches,
    lengths_for,
)
from elastic_mpi.engine.scheduler.shuffle.files import FileShuffles
from elastic_mpi.engine.scheduler.state.pool import PoolState
from elastic_mpi.engine.scheduler.state.records import TaskRecord, Withhold, WorkerRecord

FEW_INPUTS = 4  # An output has a barrier or two, and perhaps a constant that is fused with it.


@dataclass(eq=False)
class _Outputs:
    """The outputs of one shuffle, in the order of their shards."""

    barrier: TaskRecord
    tasks: list[TaskRecord]
    places: dict[TaskRecord, int]
    lengths: Lengths
    stretches: Stretches[WorkerRecord] = field(default_factory=Stretches)


class ShuffleOutputs:
    def __init__(self, state: PoolState, shuffles: FileShuffles) -> None:
        self._state = state
        self._scheduler = state.scheduler
        self._shuffles = shuffles
        self._by_barrier: dict[TaskRecord, _Outputs] = {}
        self._waiting: dict[_Outputs, None] = {}  # These have outputs that wait for a worker.
        state.events.task_forgotten.subscribe(self._on_task_forgotten)
        state.events.worker_leaving.subscribe(self._give_back)
        state.events.worker_withheld.subscribe(self._give_back)

    def applies_to(self, task: TaskRecord) -> bool:
        """Return whether a task is an output that may run anywhere, at the same cost."""
        ts = task.ts
        barrier = self._barrier_of(task)
        if barrier is None or self._scheduler.no_workers_timeout is not None:
            return False  # With that timeout, Dask would fail those that wait in a line.
        if ts.actor or ts.resource_restrictions or ts.worker_restrictions or ts.host_restrictions:
            return False
        inputs = self._state.tasks.of(ts.dependencies)
        return all(each.ts.nbytes <= SMALL or self._shuffles.size_of(each) for each in inputs)

    def add(self, task: TaskRecord) -> None:
        outputs = self._outputs_with(task)
        assert outputs is not None
        outputs.stretches.add(outputs.places[task], priority_of(task))
        self._waiting[outputs] = None

    def take(self, worker: WorkerRecord, rival: Priority | None) -> TaskRecord | None:
        """Return a worker's next output, unless another task with the priority `rival` is first.

        The output may have stopped waiting since it was added.
        """
        offers = {outputs: outputs.stretches.offer(worker) for outputs in self._waiting}
        outputs = min(offers, key=offers.__getitem__, default=None)
        if outputs is None or (rival is not None and rival < offers[outputs].priority):
            return None
        share = math.ceil(len(outputs.tasks) * worker.ws.nthreads / self._scheduler.total_nthreads)
        place = outputs.stretches.take(worker, min(share, outputs.lengths.most))
        if not outputs.stretches:
            del self._waiting[outputs]
        return outputs.tasks[place]

    def near(self, key: Key, worker: str) -> tuple[int, int]:
        """Return for how many outputs before and after this one a worker should read ahead."""
        task = self._state.tasks.get(key)
        reader = self._state.workers.get(worker)
        outputs = self._outputs_with(task) if task else None
        if not (task and reader and outputs):
            return 0, 0
        place = outputs.places[task]
        least, most = outputs.lengths
        earlier = range(place - 1, max(-1, place - most), -1)
        later = range(place + 1, min(len(outputs.tasks), place + most))
        # Outputs move between workers towards the end, and a small read then serves a few.
        before = max(_reach(outputs, reader, earlier), place % least)
        after = max(_reach(outputs, reader, later), least - 1 - place % least)
        return before, min(after, len(outputs.tasks) - 1 - place)

    def _barrier_of(self, task: TaskRecord) -> TaskRecord | None:
        """Return the barrier of an output, or for a join that of its larger side."""
        if not self._shuffles.has_any or len(task.ts.dependencies) > FEW_INPUTS:
            return None
        inputs = self._state.tasks.of(task.ts.dependencies)
        return max(filter(self._shuffles.size_of, inputs), key=self._shuffles.size_of, default=None)

    def _outputs_with(self, task: TaskRecord) -> _Outputs | None:
        barrier = self._barrier_of(task)
        if barrier is None:
            return None
        old = self._by_barrier.get(barrier)
        if old and task in old.places:
            return old
        # A later graph may have added outputs. The old list is then used until none of it waits.
        tasks = self._state.tasks.of(sorted(barrier.ts.dependents, key=_position_of))
        size = self._shuffles.size_of(barrier)
        lengths = lengths_for(len(barrier.ts.dependencies), len(tasks), size)
        places = {each: place for place, each in enumerate(tasks)}
        outputs = _Outputs(barrier, tasks, places, lengths)
        self._by_barrier[barrier] = outputs
        return outputs

    def _on_task_forgotten(self, task: TaskRecord) -> None:
        if self._by_barrier.pop(task, None):
            self._waiting = {each: None for each in self._waiting if each.barrier is not task}

    def _give_back(self, worker: WorkerRecord, _why: bool | Withhold) -> None:
        for outputs in self._waiting:
            outputs.stretches.give_back(worker)


def _reach(outputs: _Outputs, worker: WorkerRecord, places: range) -> int:
    """Count the places up to the last output that a worker is to run, before one of another's."""
    stretch = set(outputs.stretches.stretch_of(worker))
    reach = 0
    for count, place in enumerate(places, 1):
        task = outputs.tasks[place]
        if place in stretch or task.ts.processing_on is worker.ws:
            reach = count
        elif task.is_unfinished:
            break
    return reach


def _position_of(ts: TaskState) -> list[int]:
    """Order outputs by the indices in their keys. A wrong order would cost only more reads."""
    parts = ts.key if isinstance(ts.key, tuple) else ()
    return [part for part in parts if isinstance(part, int)]
