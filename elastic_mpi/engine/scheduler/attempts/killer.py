"""Ends an abandoned attempt: by its subprocesses, or else with its worker.

Its task, and any later one with its key, is held until then.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from dask.typing import Key

from elastic_mpi.core.failures import healing
from elastic_mpi.core.progress.stalls import Stall
from elastic_mpi.engine.scheduler.state.pool import PoolState
from elastic_mpi.engine.scheduler.state.records import (
    AbandonedAttempt,
    Assignment,
    Hold,
    TaskRecord,
    Withhold,
    WorkerRecord,
)
from elastic_mpi.engine.scheduler.workers.replacements import Replacements

START_CROSSES_WITHIN = 5.0  # The news that an attempt has begun may come so long after its release.
AFTERMATH = 5.0


class _KillOrder(NamedTuple):
    at: float
    is_urgent: bool  # A person waits for it.


class AttemptKiller:
    def __init__(self, state: PoolState, replacements: Replacements) -> None:
        self._state = state
        self._replacements = replacements
        self._orders: dict[int, _KillOrder] = {}  # This is by run id.
        self._pursued: set[WorkerRecord] = set()
        self._keys_being_ended: set[Key] = set()
        self._orphans: dict[Key, int] = {}  # No task has claimed these attempts, given by run id.
        state.events.task_will_run.subscribe(self._on_task_will_run)

    def end(self, run_id: int, *, is_urgent: bool) -> None:
        """End an attempt. It need not be known to have begun, as that news may be under way."""
        order = self._orders.get(run_id)
        if order is None or is_urgent > order.is_urgent:
            self._orders[run_id] = _KillOrder(self._state.clock(), is_urgent)
            if attempt := self._state.abandoned.get(run_id):
                self._pursue(attempt.worker)

    def give_up(self, assignment: Assignment) -> None:
        """End the attempt of a task that is about to be taken off its worker."""
        self._state.abandoned.abandon(assignment)
        self.end(assignment.run_id, is_urgent=False)

    def end_if_wanted_again(self, key: Key, run_id: int) -> None:
        """Let an attempt of the last coordinator run on only while no task needs its key."""
        self._orphans[key] = run_id
        task = self._state.tasks.get(key)
        if task and task.is_unfinished:
            self._on_task_will_run(task)

    def keys_on(self, worker: WorkerRecord) -> list[Key]:
        return [attempt.key for attempt in self._doomed_on(worker)]

    def can_end(self, worker: WorkerRecord) -> bool:
        rank = worker.supervisor
        return rank is not None and not rank.hello.shares_gil

    def may_have_hit(self, assignment: Assignment) -> bool:
        """Return whether a task may just have lost a subprocess along with an ended task."""
        ordered_at = assignment.worker.kill_ordered_at
        is_recent = self._state.clock() - ordered_at < AFTERMATH
        return (
            is_recent and assignment.started_at is not None and assignment.started_at <= ordered_at
        )

    def tick(self) -> None:
        for run_id, order in list(self._orders.items()):
            if attempt := self._state.abandoned.get(run_id):
                self._pursued.add(attempt.worker)
            elif self._state.clock() - order.at > START_CROSSES_WITHIN:
                del self._orders[run_id]
        abandoned = self._state.abandoned
        self._orphans = {key: run for key, run in self._orphans.items() if abandoned.get(run)}
        self._keys_being_ended = set()
        for worker in list(self._pursued):
            self._pursue(worker)
        doomed_keys = {key for worker in self._pursued for key in self.keys_on(worker)}
        for task in self._state.tasks.held(Hold.LAST_ATTEMPT):
            if not task.abandoned and task.key not in doomed_keys:
                self._state.tasks.unhold(task, Hold.LAST_ATTEMPT)

    def stalls(self) -> Iterator[Stall]:
        for attempt in self._state.abandoned:
            if attempt.run_id in self._orders and not self.can_end(attempt.worker):
                yield Stall(
                    "cannot end",
                    f"Task {attempt.key} cannot be ended, and keeps a thread of "
                    f"{attempt.worker.title} busy. With --no-nanny a task runs in its "
                    "rank's own process. Drain that section, or leave out --no-nanny.",
                )

    def _on_task_will_run(self, task: TaskRecord) -> None:
        if task.key in self._orphans:  # Dask is in a transition, so `tick` carries this out.
            order = _KillOrder(self._state.clock(), is_urgent=False)
            self._orders.setdefault(self._orphans[task.key], order)
            self._keys_being_ended.add(task.key)
        # Dask may release a running task and want it again, as when a shuffle starts anew.
        if task.abandoned or task.key in self._keys_being_ended:
            self._state.tasks.hold(task, Hold.LAST_ATTEMPT)

    def _doomed_on(self, worker: WorkerRecord) -> list[AbandonedAttempt]:
        return [attempt for attempt in worker.abandoned if attempt.run_id in self._orders]

    def _pursue(self, worker: WorkerRecord) -> None:
        rank = worker.supervisor
        doomed = self._doomed_on(worker)
        run_ids = tuple(attempt.run_id for attempt in doomed)
        if rank and run_ids != rank.end_runs:
            self._state.sections.end_runs(rank, run_ids)
            if run_ids:
                worker.kill_ordered_at = self._state.clock()
        if not doomed:
            self._pursued.discard(worker)
            self._replacements.spare(worker, Withhold.ENDING_ATTEMPT)
            return
        self._pursued.add(worker)
        if self.can_end(worker):
            keys = [attempt.key for attempt in doomed]
            self._keys_being_ended.update(keys)
            for task in self._state.tasks.find(keys):
                self._state.tasks.hold(task, Hold.LAST_ATTEMPT)
            self._state.workers.withhold(worker, Withhold.ENDING_ATTEMPT)
            self._replace_if_due(worker, doomed)

    def _replace_if_due(self, worker: WorkerRecord, doomed: list[AbandonedAttempt]) -> None:
        orders = [self._orders[attempt.run_id] for attempt in doomed]
        waited = self._state.clock() - min(order.at for order in orders)
        if waited < healing.SAVE_FROM:
            return
        running = self._state.assignments.running_on(worker)
        neighbours = [assignment.task for assignment in running if not assignment.has_seceded]
        # A long task would otherwise never finish among short ones that keep timing out.
        is_urgent = any(order.is_urgent for order in orders)
        spares = not is_urgent and any(task.was_interrupted for task in neighbours)
        is_saved = self._replacements.save(worker)
        remedy = healing.remedy_for_task(waited, is_saved=is_saved, spares_a_neighbour=spares)
        if remedy is healing.Remedy.REPLACE and not self._replacements.is_ordered(worker):
            for task in neighbours:
                task.was_interrupted = True
            self._replacements.replace(worker, f"to end task {doomed[0].key}")
