"""Ends an abandoned attempt: by its subprocesses, or else with its worker.

Its task does not run again meanwhile.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

from dask.typing import Key
from distributed.scheduler import TaskState, WorkerState

from elastic_mpi.core.failures import healing
from elastic_mpi.core.progress.stalls import Stall
from elastic_mpi.engine.scheduler.attempts.replacements import Replacements
from elastic_mpi.engine.scheduler.placement.choice import WorkerChoice
from elastic_mpi.engine.scheduler.state.abandoned import Abandoned, AbandonedAttempts
from elastic_mpi.engine.scheduler.state.assignments import Assignment, Assignments
from elastic_mpi.engine.scheduler.state.sections import Clock, Sections
from elastic_mpi.engine.scheduler.state.workers import Roster

PURPOSE = "ending"
START_CROSSES_WITHIN = 5.0
AFTERMATH = 5.0


class _Order(NamedTuple):
    at: float
    is_urgent: bool  # a person waits for it


class AttemptKiller:
    def __init__(
        self,
        sections: Sections,
        roster: Roster,
        assignments: Assignments,
        abandoned: AbandonedAttempts,
        replacements: Replacements,
        placement: WorkerChoice,
        clock: Clock,
    ) -> None:
        self._sections, self._roster, self._assignments = sections, roster, assignments
        self._abandoned, self._replacements, self._clock = abandoned, replacements, clock
        self._placement = placement
        self._orders: dict[int, _Order] = {}  # by run id
        self._ordered_at: dict[WorkerState, float] = {}
        self._interrupted: set[Key] = set()

    def end(self, run_id: int, *, is_urgent: bool) -> None:
        """Also for an assignment that has not begun, in case the news of its start is under way."""
        if (order := self._orders.get(run_id)) is None or is_urgent > order.is_urgent:
            self._orders[run_id] = _Order(self._clock(), is_urgent)
            if attempt := self._abandoned.by_id.get(run_id):
                self._pursue(attempt.ws, self._clock())

    def give_up(self, assignment: Assignment) -> None:
        """End the attempt of a task that is about to be taken off its worker."""
        self._abandoned.left_dask(assignment)
        self.end(assignment.id, is_urgent=False)

    def will_run(self, ts: TaskState) -> None:
        """Dask may release a running task and want it again, as when a shuffle starts anew."""
        if ts.key in self._abandoned.of_live_tasks:
            self._placement.await_ends([ts.key])

    def keys_on(self, ws: WorkerState) -> list[Key]:
        return [attempt.key for attempt in self._doomed_on(ws)]

    def _doomed_on(self, ws: WorkerState) -> list[Abandoned]:
        return [each for each in self._abandoned.by_worker.get(ws, ()) if each.id in self._orders]

    def can_end(self, ws: WorkerState) -> bool:
        entry = self._roster.supervised.get(ws)
        return entry is not None and not entry.rank.hello.shares_gil

    def may_have_hit(self, ws: WorkerState, started_at: float | None) -> bool:
        """Whether a task there may just have lost a subprocess that it shared with an ended one."""
        ordered_at = self._ordered_at.get(ws, -math.inf)
        return started_at is not None and self._clock() - AFTERMATH < ordered_at >= started_at

    def forget(self, ts: TaskState) -> None:
        self._interrupted.discard(ts.key)
        self._abandoned.forget(ts)

    def tick(self, now: float) -> None:
        workers = {*self._ordered_at, *self._roster.held}
        for run_id, order in list(self._orders.items()):
            if attempt := self._abandoned.by_id.get(run_id):
                workers.add(attempt.ws)
            elif now - order.at > START_CROSSES_WITHIN:
                del self._orders[run_id]
        for ws in workers:
            self._pursue(ws, now)
        running = set(self._abandoned.of_live_tasks)
        self._placement.end_waits(but_for=running.union(*map(self.keys_on, workers)))
        self._ordered_at = {ws: at for ws, at in self._ordered_at.items() if now - at < AFTERMATH}

    def stalls(self) -> Iterator[Stall]:
        for attempt in self._abandoned:
            if attempt.id in self._orders and not self.can_end(attempt.ws):
                yield Stall(
                    "cannot end",
                    f"Task {attempt.key} cannot be ended, and keeps a thread of "
                    f"{self._roster.name_of(attempt.ws)} busy. With --no-nanny a task runs in its "
                    "rank's own process. Drain that section, or leave out --no-nanny.",
                )

    def _pursue(self, ws: WorkerState, now: float) -> None:
        if (entry := self._roster.supervised.get(ws)) is None:
            return
        doomed = self._doomed_on(ws)
        if (run_ids := tuple(attempt.id for attempt in doomed)) != entry.rank.end_runs:
            self._sections.end_runs(entry.rank, run_ids)
            if run_ids:
                self._ordered_at[ws] = now
        if not doomed:
            self._replacements.let_go(ws, PURPOSE)
        elif self.can_end(ws):
            self._placement.await_ends(attempt.key for attempt in doomed)
            self._replacements.hold(ws, PURPOSE)
            self._replace_if_due(ws, doomed, now)

    def _replace_if_due(self, ws: WorkerState, doomed: list[Abandoned], now: float) -> None:
        orders = [self._orders[attempt.id] for attempt in doomed]
        if (waited := now - min(order.at for order in orders)) < healing.SAVE_FROM:
            return
        running = self._assignments.running_on(ws)
        neighbours = {a.ts.key for a in running if a.ts not in ws.long_running}
        # Or a long task would never finish among short ones that keep timing out.
        spares = bool(neighbours & self._interrupted) and not any(o.is_urgent for o in orders)
        is_saved = self._replacements.save(ws)
        remedy = healing.to_end_a_task(waited, is_saved=is_saved, spares_a_neighbour=spares)
        if remedy is healing.Remedy.REPLACE and not self._replacements.is_ordered(ws):
            self._interrupted |= neighbours
            self._replacements.replace(ws, f"to end task {doomed[0].key}")
