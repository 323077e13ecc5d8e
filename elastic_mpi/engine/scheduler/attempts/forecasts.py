"""Times the tasks that finish, each among its siblings: those of its group in Dask."""

from __future__ import annotations

from collections import defaultdict

from distributed import Scheduler
from distributed.scheduler import TaskState

from elastic_mpi.core.progress.forecast import Finished, TaskKind, Throughput, time_left
from elastic_mpi.engine.scheduler.clients.children import UNFINISHED
from elastic_mpi.engine.scheduler.state.assignments import Assignments
from elastic_mpi.engine.scheduler.state.sections import Clock


class Forecasts:
    def __init__(self, scheduler: Scheduler, assignments: Assignments, clock: Clock) -> None:
        self._scheduler, self._assignments, self._clock = scheduler, assignments, clock
        self._throughput = Throughput()
        self._by_group: defaultdict[str, Finished] = defaultdict(Finished)

    @property
    def longest_task(self) -> float:
        return self._throughput.finished.longest

    def add(self, ts: TaskState, seconds: float) -> None:
        self._throughput.finished.add(seconds)
        self._by_group[ts.group.name].add(seconds)

    def siblings_of(self, ts: TaskState) -> Finished:
        return self._by_group.get(ts.group.name) or Finished()

    def tick(self) -> None:
        self._throughput.sample(self._clock(), busy=bool(self._assignments.by_key))
        for name in self._by_group.keys() - self._scheduler.task_groups.keys():
            del self._by_group[name]

    def rate(self) -> float | None:
        speed = self._throughput.speed(self._clock())
        return speed.tasks if speed else None

    def time_left(self) -> float | None:
        ages = defaultdict(list)
        for assignment in self._assignments.begun:
            ages[assignment.ts.group.name].append(self._assignments.age_of(assignment))
        kinds = [
            TaskKind(count, ages[name], self._by_group.get(name) or Finished())
            for name, group in self._scheduler.task_groups.items()
            if (count := sum(n for state, n in group.states.items() if state in UNFINISHED))
        ]
        return time_left(kinds, self._throughput.speed(self._clock()))
