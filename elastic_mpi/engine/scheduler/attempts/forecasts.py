"""Times the tasks that finish, each among its siblings, which are those of its group in Dask."""

from __future__ import annotations

from collections import defaultdict

from elastic_mpi.core.progress.forecast import DurationStats, TaskKind, Throughput, time_left
from elastic_mpi.engine.scheduler.state.pool import PoolState
from elastic_mpi.engine.scheduler.state.records import UNFINISHED, TaskRecord


class Forecasts:
    def __init__(self, state: PoolState) -> None:
        self._state = state
        self._throughput = Throughput()
        self._by_group: defaultdict[str, DurationStats] = defaultdict(DurationStats)

    @property
    def longest_task(self) -> float:
        return self._throughput.finished.longest

    def add(self, task: TaskRecord, seconds: float) -> None:
        self._throughput.finished.add(seconds)
        self._by_group[task.ts.group.name].add(seconds)

    def siblings_of(self, task: TaskRecord) -> DurationStats:
        return self._by_group.get(task.ts.group.name) or DurationStats()

    def tick(self) -> None:
        assignments = self._state.assignments
        is_busy = bool(assignments.begun or assignments.unbegun)
        self._throughput.sample(self._state.clock(), busy=is_busy)
        for name in self._by_group.keys() - self._state.scheduler.task_groups.keys():
            del self._by_group[name]

    def rate(self) -> float | None:
        speed = self._throughput.speed(self._state.clock())
        return speed.tasks if speed else None

    def time_left(self) -> float | None:
        assignments = self._state.assignments
        ages = defaultdict(list)
        for assignment in assignments.begun:
            ages[assignment.task.ts.group.name].append(assignments.age_of(assignment))
        kinds = []
        for name, group in self._state.scheduler.task_groups.items():
            if count := sum(n for state, n in group.states.items() if state in UNFINISHED):
                kinds.append(
                    TaskKind(count, ages[name], self._by_group.get(name) or DurationStats())
                )
        return time_left(kinds, self._throughput.speed(self._state.clock()))
