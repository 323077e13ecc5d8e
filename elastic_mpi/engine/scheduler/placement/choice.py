"""Where a task goes when Dask's choice will not do: it failed, is moved, is long or wide.

In a large pool that holds for most tasks, as Dask would compare all workers for each.
"""

from __future__ import annotations

import math
import random
from collections.abc import Collection, Hashable, Iterable, Mapping
from functools import partial

from dask.typing import Key
from distributed import Scheduler
from distributed.scheduler import TaskState, WorkerState

from elastic_mpi.core.failures.blame import FREE, Steering
from elastic_mpi.engine import wire
from elastic_mpi.engine.carried import Carried
from elastic_mpi.engine.scheduler.placement.durations import DURATION, Durations
from elastic_mpi.engine.scheduler.placement.queueing import FEW_WORKERS
from elastic_mpi.engine.scheduler.placement.resource_index import ResourceIndex
from elastic_mpi.engine.scheduler.placement.resource_quotas import ResourceQuotas
from elastic_mpi.engine.scheduler.placement.waiting import WaitingTasks
from elastic_mpi.engine.scheduler.placement.wide_tasks import RANKS, WideTasks, width_of
from elastic_mpi.engine.scheduler.shuffle.p2p import is_barrier
from elastic_mpi.engine.scheduler.state.abandoned import AbandonedAttempts
from elastic_mpi.engine.scheduler.state.loop_budget import LoopBudget
from elastic_mpi.engine.scheduler.state.workers import Roster

SHORTLIST = 8


class WorkerChoice:
    def __init__(
        self,
        scheduler: Scheduler,
        roster: Roster,
        durations: Durations,
        abandoned: AbandonedAttempts,
        wide: WideTasks,
        rations: ResourceQuotas,
        turns: LoopBudget,
        destinations: Carried[Mapping[Key, WorkerState]],
    ) -> None:
        self._scheduler, self._roster, self._durations = scheduler, roster, durations
        self._abandoned, self._wide, self._destinations = abandoned, wide, destinations
        self._steering: dict[Key, Steering] = {}
        self.awaiting_an_end: set[Key] = set()  # of an attempt that the pool has given up
        self.on_offer: set[TaskState] = set()  # held back, as a kept result may make them needless
        # Tasks that still run since the last coordinator, on this worker or on one yet to come.
        self.pinned: dict[TaskState, WorkerState | None] = {}
        self.unplaced = WaitingTasks(scheduler, turns)
        self._suppliers, self._rations, self._turns = ResourceIndex(scheduler), rations, turns
        self._with_a_free_thread: set[WorkerState] = set()

    def is_special(self, ts: TaskState) -> bool:
        return (
            ts.key in self._steering
            or ts.key in self.awaiting_an_end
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
        return self._steering.get(ts.key, FREE).held or ts.key in self.awaiting_an_end

    def await_ends(self, keys: Iterable[Key]) -> None:
        self.awaiting_an_end.update(keys)

    def end_waits(self, but_for: set[Key]) -> None:
        for key in self.awaiting_an_end - but_for:
            self.awaiting_an_end.remove(key)
            if ts := self._scheduler.tasks.get(key):
                self.place_again(ts)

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
        self.unplaced.discard(ts)

    def worker_came(self, ws: WorkerState) -> None:
        """Or is running again, or has new resources."""
        self._suppliers.resources_changed(ws)
        self.unplaced.worker_came()

    def worker_left(self, ws: WorkerState) -> None:
        self._suppliers.worker_left(ws)
        self._rations.worker_left(ws)
        self._with_a_free_thread.discard(ws)

    def worker_changed(self, ws: WorkerState) -> None:
        """It has got, begun or finished a task."""
        has_room = ws in self._scheduler.idle_task_count
        if has_room and len(ws.processing) - len(ws.long_running) < ws.nthreads:
            self._with_a_free_thread.add(ws)
        else:
            self._with_a_free_thread.discard(ws)
        if self._rations.runs_low(ws) or (has_room and ws.resources):
            self.unplaced.ration_is_due()

    def suits_dask(self, ts: TaskState) -> bool:
        """Whether Dask would choose well, and without a walk over many workers."""
        running = self._scheduler.running
        if self.is_special(ts) or self._turns.is_spent or self._rations.apply_to(ts):
            return False
        if len(running) <= FEW_WORKERS or ts.worker_restrictions:
            return True
        holders = running & _holders_of_inputs(ts)
        return 0 < len(holders) <= FEW_WORKERS and not (ts.actor or ts.resource_restrictions)

    def choose(self, ts: TaskState) -> WorkerState | None:
        """Without a worker it waits: in a line, or for whoever holds it back to `place_again`."""
        if ws := self.pinned.get(ts):
            return None if self._waits_for_a_turn(ts) else ws
        if ts in self.pinned or self.is_held(ts) or ts in self.on_offer:
            self.unplaced.discard(ts)
            self._wide.waiting.discard(ts)
            return None
        if width_of(ts):
            self.unplaced.discard(ts)
            return self._wide.leader_for(ts, self.kind_of(ts))
        target = self._destinations.value.get(ts.key)
        if target and target in self._scheduler.running and not self._roster.is_withheld(target):
            return target
        return None if self._waits_for_a_turn(ts) else self._best_for(ts)

    def _waits_for_a_turn(self, ts: TaskState) -> bool:
        if waits := self._turns.is_spent and not ts.actor:
            self.unplaced.add(ts, self.unplaced.for_a_turn)
        return waits

    def _best_for(self, ts: TaskState) -> WorkerState | None:
        scheduler, unplaced = self._scheduler, self.unplaced
        self._turns.spend()
        workers, line = self._valid_for(ts), unplaced.for_a_worker
        if workers and self._rations.apply_to(ts) and not self.is_special(ts):
            return self._ration_out(ts, workers)
        if self._durations.declared_by(ts) is not None or self._roster.withholds_any(workers):
            with_room, line = workers & scheduler.idle_task_count, unplaced.for_room
            workers = with_room and with_room.difference(*self._durations.too_short(ts, workers))
        if not workers:
            unplaced.add(ts, line, self._line_for(ts))
            return None
        return self._best_of(ts, workers)

    def _ration_out(self, ts: TaskState, workers: set[WorkerState]) -> WorkerState | None:
        kind = self.kind_of(ts)
        if not (takers := self._roster.not_withheld(self._rations.takers(ts, kind, workers))):
            self.unplaced.add(ts, self.unplaced.for_a_ration, kind)
            return None
        self._rations.give(ts, kind, ws := self._best_of(ts, takers))
        return ws

    def _best_of(self, ts: TaskState, workers: set[WorkerState]) -> WorkerState:
        shortlist = self._shortlist(ts, self._narrow(ts, workers))
        return min(shortlist, key=partial(self._scheduler.worker_objective, ts))

    def eligible(self, ts: TaskState) -> set[WorkerState]:
        """The running workers that may have this task. The caller must not change the set."""
        too_short = self._durations.too_short(ts, workers := self._valid_for(ts))
        return workers.difference(*too_short) if too_short else workers

    def _valid_for(self, ts: TaskState) -> set[WorkerState]:
        workers = self._suppliers.valid_workers(ts)
        if workers is None or (not workers and ts.loose_restrictions):
            return self._scheduler.running
        return workers

    def lacking_time(self, ts: TaskState) -> set[WorkerState]:
        """The running workers whose sections are too near their end for the declared duration."""
        is_timed = bool(self._durations.declared_by(ts))
        return self._scheduler.running - self.eligible(ts) if is_timed else set()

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

    def _narrow(self, ts: TaskState, workers: set[WorkerState]) -> set[WorkerState]:
        """To those that nothing speaks against, if there are any."""
        scheduler, roster, steering = self._scheduler, self._roster, self.steering_of(ts)
        if blocked := {w for w in self._abandoned.by_worker if self._abandoned.blocks(w, ts.key)}:
            workers = workers - blocked or workers
        if steering.avoid_hosts or steering.avoid_sections:
            elsewhere = workers.difference(
                *(roster.on_host.get(host, ()) for host in steering.avoid_hosts),
                *(roster.in_section.get(section, ()) for section in steering.avoid_sections),
            )
            if steering.insist or not elsewhere.isdisjoint(scheduler.idle_task_count):
                workers = elsewhere or workers
        if steering.alone:
            workers = {
                ws for ws in workers & self._with_a_free_thread if not ws.processing
            } or workers
        return workers

    def _shortlist(self, ts: TaskState, workers: set[WorkerState]) -> Collection[WorkerState]:
        """Of many, a few that have its inputs and a few of the least busy."""
        if len(workers) <= FEW_WORKERS:
            return workers
        with_room = self._scheduler.idle_task_count
        least_busy = workers & self._with_a_free_thread or workers & with_room or workers
        return [*_sample(workers & _holders_of_inputs(ts)), *_sample(least_busy)]

    def _line_for(self, ts: TaskState) -> Hashable:
        """Durations within a fifth of each other share one, so that lines stay few."""
        duration = self._durations.declared_by(ts)
        return restrictions_of(ts), duration and round(4 * math.log2(duration))


def _holders_of_inputs(ts: TaskState) -> set[WorkerState]:
    return set[WorkerState]().union(*(dts.who_has or () for dts in ts.dependencies))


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
