"""Which rank each of Dask's workers belongs to, and what its section's state means for it."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from distributed import Scheduler
from distributed.core import Status
from distributed.diagnostics.plugin import SchedulerPlugin
from distributed.scheduler import WorkerState

from elastic_mpi.core.attempts import Place
from elastic_mpi.core.sections import Rank, Section, State
from elastic_mpi.engine.nanny import SUPERVISED
from elastic_mpi.engine.shuffles import restart_shuffles_on

if TYPE_CHECKING:
    from elastic_mpi.engine.scheduler import PoolScheduler

STRANGERS = "other workers"  # the name under which workers without a rank are shown


@dataclass(eq=False, slots=True)
class Seat:
    rank: Rank
    serial: int
    place: Place
    job_memory: int | None
    own_status: Status  # what the worker says of itself


class Roster(SchedulerPlugin):
    name = "elastic-mpi-roster"

    def __init__(self, scheduler: PoolScheduler) -> None:
        self._scheduler = scheduler
        self._host = scheduler.pool
        self.seats: dict[WorkerState, Seat] = {}
        self.draining: set[WorkerState] = set()
        self._by_rank: dict[Rank, WorkerState] = {}

    def rank_of(self, extra: dict[str, Any]) -> Rank | None:
        return self._host.membership.ranks.get(extra[SUPERVISED]["peer"])

    def worker_of(self, rank: Rank) -> WorkerState | None:
        return self._by_rank.get(rank)

    def workers_of(self, section: Section) -> list[WorkerState]:
        return [ws for rank in section.ranks.values() if (ws := self._by_rank.get(rank))]

    def place_of(self, ws: WorkerState) -> Place:
        seat = self.seats.get(ws)
        return seat.place if seat else Place(STRANGERS, None, ws.host)

    def fate_of(self, ws: WorkerState) -> Hashable:
        """Equal for workers that one cancellation takes together."""
        seat = self.seats.get(ws)
        return seat.rank.section if seat else ws.host

    def add_worker(self, scheduler: Scheduler, worker: str) -> None:
        ws = scheduler.workers[worker]
        if SUPERVISED in ws.extra and (rank := self.rank_of(ws.extra)):
            badge = ws.extra[SUPERVISED]
            self.seats[ws] = Seat(rank, badge["serial"], rank.place, badge["job_memory"], ws.status)
            self._by_rank[rank] = ws
            self._host.carry_out(self._host.membership.worker_joined(rank, badge["serial"]))
            self._host.recount(rank.section)

    def unseat(self, ws: WorkerState) -> Seat | None:
        self.draining.discard(ws)
        if seat := self.seats.pop(ws, None):
            del self._by_rank[seat.rank]
            self._host.recount(seat.rank.section)
        return seat

    def status_for(self, ws: WorkerState, own: Status | None = None) -> Status:
        """The worker's own status, unless its section gives a reason to send it nothing."""
        seat = self.seats.get(ws)
        if seat is None:
            return own or ws.status
        seat.own_status = own or seat.own_status
        section = seat.rank.section
        if seat.own_status not in (Status.running, Status.paused):
            return seat.own_status
        if section.state is State.DRAINING or seat.rank.leave or seat.rank.gone:
            self.draining.add(ws)
            return Status.closing_gracefully
        return Status.paused if section.benched else seat.own_status

    def section_changed(self, section: Section) -> None:
        workers = self.workers_of(section)
        new = [ws for ws in workers if ws not in self.draining]
        for ws in workers:
            self._scheduler.apply_status(ws)
        if section.state is State.DRAINING:
            restart_shuffles_on(self._scheduler, new)
            for ws in new:
                self._scheduler.copier.rescue(ws)
                self._scheduler.admission.recall_all(ws)

    def evict(self, rank: Rank) -> None:
        if ws := self._by_rank.get(rank):
            self._scheduler.apply_status(ws)
            self._scheduler.remove_soon(ws)

    def dismiss(self, ws: WorkerState, reason: str) -> None:
        if seat := self.seats.get(ws):
            self._host.carry_out(self._host.membership.dismiss(seat.rank, reason, time.monotonic()))

    def tick(self) -> None:
        for ws in list(self.draining):
            rank = self.seats[ws].rank
            if rank.leave or rank.gone or ws.processing:
                continue
            if self._scheduler.copier.has_saved_all(ws):
                self.dismiss(ws, rank.section.reason or "it has drained")

    async def replace(
        self, workers: Iterable[WorkerState], *, timeout: float, wait: bool
    ) -> dict[str, str]:
        """Have their ranks replace these workers, as Nannies would."""
        old = {ws: self.seats[ws].rank for ws in workers}
        for rank in old.values():
            self._host.carry_out(self._host.membership.replace_worker(rank, time.monotonic()))

        def outcome(ws: WorkerState, rank: Rank) -> str:
            new = self._by_rank.get(rank)
            if new is ws:
                return "timed out"
            if rank.gone:
                return "removed"
            return "OK" if not wait or new in self._scheduler.running else "timed out"

        deadline = time.monotonic() + timeout
        while True:
            outcomes = {ws.address: outcome(ws, rank) for ws, rank in old.items()}
            if "timed out" not in outcomes.values() or time.monotonic() > deadline:
                return outcomes
            await asyncio.sleep(0.05)
