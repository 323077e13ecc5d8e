"""Removes a worker, and tells all who must know before Dask requeues its tasks."""

from __future__ import annotations

import time

from distributed import Scheduler
from distributed.core import Status
from distributed.scheduler import WorkerState

from elastic_mpi.core.pool.sections import Rank
from elastic_mpi.engine.scheduler.attempts.failures import Failures
from elastic_mpi.engine.scheduler.attempts.killer import AttemptKiller
from elastic_mpi.engine.scheduler.clients.callers import Callers
from elastic_mpi.engine.scheduler.state.assignments import Assignments
from elastic_mpi.engine.scheduler.state.loop_budget import LoopBudget
from elastic_mpi.engine.scheduler.state.sections import Sections
from elastic_mpi.engine.scheduler.state.workers import Roster
from elastic_mpi.engine.scheduler.workers.calls import WorkerCalls

STEPS_OF_A_REMOVAL = 3


class Departures:
    def __init__(
        self,
        scheduler: Scheduler,
        sections: Sections,
        roster: Roster,
        assignments: Assignments,
        failures: Failures,
        endings: AttemptKiller,
        callers: Callers,
        worker_calls: WorkerCalls,
        turns: LoopBudget,
    ) -> None:
        self._scheduler, self._sections, self._roster = scheduler, sections, roster
        self._assignments, self._failures, self._endings = assignments, failures, endings
        self._callers, self._worker_calls, self._turns = callers, worker_calls, turns

    def dismiss(self, ws: WorkerState, reason: str) -> None:
        """Have its rank leave, which would otherwise replace it."""
        if entry := self._roster.supervised.get(ws):
            self._sections.dismiss(entry.rank, reason)

    def evict(self, rank: Rank) -> None:
        """The rank is gone, or says that its worker is, though their connection may be open."""
        if ws := self._roster.worker_of(rank):
            own = self._roster.supervised[ws].own_status
            self._scheduler.handle_worker_status_change(own, ws, "rank-gone")
        for each in [ws] if ws else self._roster.guests_of(rank):
            if self._scheduler.status is Status.running:
                self._scheduler._ongoing_background_tasks.call_soon(self.remove, each)

    async def remove(self, ws: WorkerState) -> None:
        """And hang up, so that nothing is heard from it if it thaws."""
        scheduler = self._scheduler
        if scheduler.workers.get(ws.address) is ws:
            stream = scheduler.stream_comms[ws.address]
            await scheduler.remove_worker(ws.address, stimulus_id=f"rank-gone-{time.time()}")
            stream.abort()

    async def wait_for_turn(self, ws: WorkerState) -> None:
        """When thousands leave at once. It gets no task meanwhile."""
        if self._turns.is_spent:
            self._scheduler.handle_worker_status_change(Status.closing, ws, "leaving")
        await self._turns.wait_for(STEPS_OF_A_REMOVAL)

    def is_leaving(self, ws: WorkerState, expected: bool) -> None:
        place, guest_of = self._roster.place_of(ws), self._roster.guests.get(ws)
        entry = self._roster.remove(ws)
        self._scheduler.running.discard(ws)
        self._callers.worker_left(ws)
        self._worker_calls.worker_left(ws.address)
        assigned = [self._assignments.by_key[ts.key] for ts in ws.processing]
        if entry:
            self._failures.worker_left(ws, entry, assigned, self._endings.keys_on(ws))
            self._sections.worker_left(entry.rank, entry.identity.serial)
        else:
            expected |= guest_of is not None and guest_of.section.warned
            self._failures.stock_worker_left(ws, place, assigned, expected)
        if guest_of and guest_of.worker is not None and not self._roster.guests_of(guest_of):
            self._sections.worker_left(guest_of, guest_of.worker)
