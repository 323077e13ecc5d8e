"""Where a task goes when Dask's own choice will not do, and how many a worker is given."""

from __future__ import annotations

import math
import time
from collections.abc import Hashable
from functools import partial
from typing import TYPE_CHECKING

from dask.typing import Key
from distributed.scheduler import TaskState, WorkerState

from elastic_mpi.core.blame import FREE, Steering
from elastic_mpi.core.pacing import prefetch_depth, sections_for
from elastic_mpi.core.sections import State
from elastic_mpi.engine.roster import STRANGERS
from elastic_mpi.engine.runs import restrictions_of
from elastic_mpi.engine.shuffles import is_barrier
from elastic_mpi.units import format_duration, parse_duration

if TYPE_CHECKING:
    from elastic_mpi.engine.scheduler import PoolScheduler

DURATION = "duration"  # the annotation


class Placement:
    def __init__(self, scheduler: PoolScheduler) -> None:
        self._scheduler = scheduler
        self.steering: dict[Key, Steering] = {}
        self.directed: dict[Key, WorkerState] = {}  # while a task is on its way to a chosen worker
        # Tasks that declare a duration wait here for a free place in a section with time enough.
        self._parked: dict[Hashable, dict[TaskState, None]] = {}
        self._topping_up: WorkerState | None = None
        self._emptiest: list[WorkerState] = []
        self._least_load = 0.0

    def is_special(self, ts: TaskState) -> bool:
        key = ts.key
        return key in self.steering or key in self.directed or DURATION in (ts.annotations or ())

    def kind_of(self, ts: TaskState) -> Hashable:
        if ts.key in self.steering:
            return ts
        duration = self.duration_of(ts)
        return restrictions_of(ts) if duration is None else (duration, restrictions_of(ts))

    def steer(self, key: Key, steering: Steering) -> None:
        before = self.steering.pop(key, FREE)
        if steering != FREE:
            self.steering[key] = steering
        scheduler, ts = self._scheduler, self._scheduler.tasks.get(key)
        if ts is None:
            return
        if before.alone and not steering.alone and ts.processing_on in scheduler.roster.seats:
            scheduler.worker_send(ts.processing_on.address, {"op": "allow-company", "key": key})
        if ts.state == "no-worker" and not steering.held:
            # Only through "released" does a task get back into the scheduler's queue.
            queues = scheduler.is_rootish(ts) and not is_barrier(ts)
            scheduler.transitions({key: "released" if queues else "processing"}, "steer")

    def choose(self, ts: TaskState) -> WorkerState | None:
        scheduler, steering = self._scheduler, self.steering.get(ts.key, FREE)
        if steering.held:
            return None
        if (target := self.directed.get(ts.key)) in scheduler.running:
            return target
        workers = self.eligible(ts)
        if self.duration_of(ts) is not None:
            workers = workers & scheduler.idle_task_count
            if not workers:
                self._parked.setdefault(self.kind_of(ts), {})[ts] = None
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
        duration = self.duration_of(ts)
        return workers if duration is None else self._with_time_for(duration, workers, ts)

    def welcomes(self, ts: TaskState, ws: WorkerState) -> bool:
        """Whether moving a task to this eligible worker agrees with its past."""
        steering = self.steering.get(ts.key, FREE)
        if steering.alone and ws.processing:
            return False
        if self._scheduler.roster.place_of(ws).host in steering.avoid_hosts:
            here = ts.processing_on
            if here and self._scheduler.roster.place_of(here).host not in steering.avoid_hosts:
                return False
        return not self.steering or not any(
            self.steering.get(other.key, FREE).alone for other in ws.processing
        )

    def _is_avoided(self, ws: WorkerState, steering: Steering) -> bool:
        place = self._scheduler.roster.place_of(ws)
        return place.host in steering.avoid_hosts or place.section in steering.avoid_sections

    # Declared durations

    def duration_of(self, ts: TaskState) -> float | None:
        if not ts.annotations or (declared := ts.annotations.get(DURATION)) is None:
            return None
        try:
            if hasattr(declared, "total_seconds"):
                return float(declared.total_seconds())
            return parse_duration(str(declared))
        except ValueError as error:
            self._scheduler.pool.warn(DURATION, f"The annotation duration={declared!r} {error}.")
            return None

    def _with_time_for(
        self, duration: float, workers: set[WorkerState], ts: TaskState
    ) -> set[WorkerState]:
        pool, roster, now = self._scheduler.pool, self._scheduler.roster, time.monotonic()
        sections = pool.membership.sections
        present = {roster.place_of(ws).section for ws in workers}
        left = {
            name: math.inf if name == STRANGERS else sections[name].time_left(now)
            for name in present
        }
        # More sections are no help if even a new one is too short.
        known = sections.values()
        expected = any(s.state is State.STARTING and s.time_left(now) >= duration for s in known)
        expected |= pool.expects_more and any(s.time_left(s.joined_at) >= duration for s in known)
        chosen, fits = sections_for(duration, left, expected)
        if left and not fits:
            outcome = "waits for a new one" if expected else "runs where it gets furthest"
            pool.warn(
                f"too long, {outcome}",
                f"Task {ts.key!r} declares {format_duration(duration)}, and no section has more "
                f"than {format_duration(max(left.values()))} left. It {outcome}, as do others "
                "like it. Ask for longer jobs, or save progress with elastic_mpi.checkpoint().",
            )
        return {ws for ws in workers if roster.place_of(ws).section in chosen}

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

    # The scheduler's queue

    def next_for_queue(self) -> WorkerState | None:
        """The least loaded worker with room, found without a walk over all for each task."""
        if self._topping_up is not None:
            return self._topping_up
        with_room = self._scheduler.idle_task_count
        while self._emptiest:
            ws = self._emptiest.pop()
            if ws in with_room and _load(ws) <= self._least_load:
                return ws
        if not with_room:
            return None
        self._least_load = min(map(_load, with_room))
        self._emptiest = [ws for ws in with_room if _load(ws) == self._least_load]
        chosen = self._emptiest.pop()
        if len(with_room) < 64:
            self._emptiest.clear()
        return chosen

    def top_up(self, ws: WorkerState, done: TaskState, seconds: float, stimulus_id: str) -> None:
        """A worker that has finished a quick task gets more of that kind than Dask would give."""
        scheduler, prefix = self._scheduler, done.prefix
        depth = prefetch_depth(max(seconds, prefix.duration_average), done.nbytes) * ws.nthreads
        if 2 * len(ws.processing) >= depth or ws not in scheduler.running:
            return
        queued, self._topping_up = scheduler.queued, ws
        try:
            while queued and len(ws.processing) < depth and (ts := queued.peek()).prefix is prefix:
                scheduler.transitions({ts.key: "processing"}, stimulus_id)
        finally:
            self._topping_up = None


def _load(ws: WorkerState) -> float:
    return len(ws.processing) / ws.nthreads
