"""Where a task goes when Dask's choice will not do: it failed, is moved, is long or wide."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from functools import partial

from dask.typing import Key
from distributed import Scheduler
from distributed.scheduler import TaskState, WorkerState

from elastic_mpi.core.blame import FREE, Steering
from elastic_mpi.engine import wire
from elastic_mpi.engine.carried import Carried
from elastic_mpi.engine.keeping.shuffles import is_barrier
from elastic_mpi.engine.scheduler.abandoned import AbandonedAttempts
from elastic_mpi.engine.scheduler.durations import DURATION, Durations
from elastic_mpi.engine.scheduler.roster import Roster
from elastic_mpi.engine.scheduler.wide_tasks import RANKS, WideTasks, width_of


class Placement:
    def __init__(
        self,
        scheduler: Scheduler,
        roster: Roster,
        durations: Durations,
        abandoned: AbandonedAttempts,
        wide: WideTasks,
        destinations: Carried[Mapping[Key, WorkerState]],
    ) -> None:
        self._scheduler, self._roster, self._durations = scheduler, roster, durations
        self._abandoned, self._wide, self._destinations = abandoned, wide, destinations
        self._steering: dict[Key, Steering] = {}
        self.on_offer: set[TaskState] = set()  # held back, as a kept result may make them needless
        # Tasks that still run since the last coordinator, on this worker or on one yet to come.
        self.pinned: dict[TaskState, WorkerState | None] = {}
        # Tasks wait here for a free place in a section with time enough, or that no wide task has.
        self._parked: dict[Hashable, dict[TaskState, None]] = {}

    def is_special(self, ts: TaskState) -> bool:
        return (
            ts.key in self._steering
            or ts in self.on_offer
            or ts in self.pinned
            or ts.key in self._destinations.value
            or bool(ts.annotations and (DURATION in ts.annotations or RANKS in ts.annotations))
        )

    def kind_of(self, ts: TaskState) -> Hashable:
        if ts.key in self._steering or (ts.processing_on and width_of(ts)):
            return ts
        duration = self._durations.declared_by(ts)
        return restrictions_of(ts) if duration is None else (duration, restrictions_of(ts))

    def steering_of(self, ts: TaskState) -> Steering:
        return self._steering.get(ts.key, FREE)

    def runs_alone(self, ts: TaskState) -> bool:
        return self._steering.get(ts.key, FREE).alone

    def is_held(self, ts: TaskState) -> bool:
        return self._steering.get(ts.key, FREE).held

    def steer(self, key: Key, steering: Steering) -> None:
        before = self._steering.pop(key, FREE)
        if steering != FREE:
            self._steering[key] = steering
        scheduler, ts = self._scheduler, self._scheduler.tasks.get(key)
        if ts is None:
            return
        if before.alone and not steering.alone and ts.processing_on in self._roster.supervised:
            scheduler.worker_send(ts.processing_on.address, wire.allow_company(key))
        if not steering.held:
            self.place_again(ts)

    def place_again(self, ts: TaskState) -> None:
        if ts.state == "no-worker":
            # Only through "released" does a task get back into the scheduler's queue.
            queues = self._scheduler.is_rootish(ts) and not is_barrier(ts)
            self._scheduler.transitions({ts.key: "released" if queues else "processing"}, "steer")

    def forget(self, ts: TaskState) -> None:
        self._steering.pop(ts.key, None)
        self._wide.forget(ts)

    def choose(self, ts: TaskState) -> WorkerState | None:
        scheduler, steering = self._scheduler, self._steering.get(ts.key, FREE)
        if ts in self.pinned:
            return self.pinned[ts]
        if steering.held or ts in self.on_offer:
            self._wide.stop_waiting(ts)
            return None
        if width_of(ts):
            return self._wide.leader_for(ts, self.kind_of(ts))
        target, is_withheld = self._destinations.value.get(ts.key), self._roster.is_withheld
        if target and target in scheduler.running and not is_withheld(target):
            return target
        workers = self.eligible(ts)
        some_withheld = self._roster.withheld and any(map(is_withheld, workers))
        if self._durations.declared_by(ts) is not None or some_withheld:
            workers = workers & scheduler.idle_task_count
            if not workers:
                self._parked.setdefault(self.kind_of(ts), {})[ts] = None
        if self._abandoned.by_worker:
            workers = {ws for ws in workers if not self._abandoned.blocks(ws, ts.key)} or workers
        elsewhere = {ws for ws in workers if not self._is_avoided(ws, steering)}
        if elsewhere and (steering.insist or not elsewhere.isdisjoint(scheduler.idle_task_count)):
            workers = elsewhere
        if steering.alone:
            workers = {ws for ws in workers if not ws.processing} or workers
        return min(workers, key=partial(scheduler.worker_objective, ts), default=None)

    def eligible(self, ts: TaskState) -> set[WorkerState]:
        """The running workers that may have this task. The caller must not change the set."""
        workers = self._scheduler.valid_workers(ts)
        if workers is None or (not workers and ts.loose_restrictions):
            workers = self._scheduler.running
        return self._durations.with_time_for(ts, workers)

    def lacks_time(self, ts: TaskState, ws: WorkerState) -> bool:
        """Whether a running worker's section is too near its end for the declared duration."""
        timed = bool(self._durations.declared_by(ts)) and ws in self._scheduler.running
        return timed and ws not in self.eligible(ts)

    def welcomes(self, ts: TaskState, ws: WorkerState) -> bool:
        """Whether moving a task to this eligible worker agrees with its past."""
        steering, place_of = self._steering.get(ts.key, FREE), self._roster.place_of
        if width_of(ts) or (steering.alone and ws.processing) or self._abandoned.blocks(ws, ts.key):
            return False
        if place_of(ws).host in steering.avoid_hosts:
            here = ts.processing_on
            if here and place_of(here).host not in steering.avoid_hosts:
                return False
        return not self._steering or not any(map(self.runs_alone, ws.processing))

    def first_narrow(self) -> tuple[float, ...] | None:
        """The priority of the earliest narrow task that has no worker yet."""
        queued = self._scheduler.queued
        heads = [next(iter(tasks), None) for tasks in self._parked.values()]
        heads.append(queued.peek() if queued else None)
        waiting = (ts for ts in heads if ts and ts.state in ("no-worker", "queued"))
        return min((ts.priority for ts in waiting if ts.priority), default=None)

    def offer_parked(self, stimulus_id: str) -> None:
        scheduler = self._scheduler
        for kind, tasks in list(self._parked.items()):
            while tasks and scheduler.idle_task_count:
                ts = next(iter(tasks))
                del tasks[ts]
                if ts.state == "no-worker":
                    scheduler.transitions({ts.key: "processing"}, stimulus_id)
                    if ts in tasks:  # it was parked again, and so would the others be
                        break
            if not tasks:
                del self._parked[kind]

    def _is_avoided(self, ws: WorkerState, steering: Steering) -> bool:
        place = self._roster.place_of(ws)
        return place.host in steering.avoid_hosts or place.section in steering.avoid_sections


def restrictions_of(ts: TaskState) -> Hashable:
    if not (ts.resource_restrictions or ts.worker_restrictions or ts.host_restrictions):
        return None
    return (
        frozenset((ts.resource_restrictions or {}).items()),
        frozenset(ts.worker_restrictions or ()),
        frozenset(ts.host_restrictions or ()),
        ts.loose_restrictions,
    )
