"""Which rank each of Dask's workers belongs to, and what its section's state means for it."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass

from distributed.core import Status
from distributed.scheduler import WorkerState

from elastic_mpi.core.attempts import Place
from elastic_mpi.core.sections import Rank, Section, State
from elastic_mpi.engine.wire import Identity

STOCK_WORKERS = "other workers"  # the name under which workers without a rank are shown


@dataclass(eq=False, slots=True)
class Supervised:
    """A worker that has a rank."""

    rank: Rank
    identity: Identity
    place: Place
    own_status: Status  # what the worker says of itself
    has_worked: bool = False


class Roster:
    def __init__(self) -> None:
        self.supervised: dict[WorkerState, Supervised] = {}
        self.draining: set[WorkerState] = set()
        self.held: dict[WorkerState, set[str]] = {}  # they may be replaced, for these purposes
        self.withheld: set[Rank] = set()  # from narrow tasks, for wide ones
        self._by_rank: dict[Rank, WorkerState] = {}

    def add(self, ws: WorkerState, rank: Rank, identity: Identity) -> None:
        self.supervised[ws] = Supervised(rank, identity, rank.place, ws.status)
        self._by_rank[rank] = ws

    def remove(self, ws: WorkerState) -> Supervised | None:
        self.draining.discard(ws)
        self.held.pop(ws, None)
        if entry := self.supervised.pop(ws, None):
            del self._by_rank[entry.rank]
        return entry

    def worker_of(self, rank: Rank) -> WorkerState | None:
        return self._by_rank.get(rank)

    def workers_of(self, section: Section) -> list[WorkerState]:
        return [ws for rank in section.ranks.values() if (ws := self._by_rank.get(rank))]

    def place_of(self, ws: WorkerState) -> Place:
        entry = self.supervised.get(ws)
        return entry.place if entry else Place(STOCK_WORKERS, None, ws.host)

    def name_of(self, ws: WorkerState) -> str:
        """For people."""
        return f"worker {ws.name} on {self.place_of(ws).host}"

    def is_leaving(self, ws: WorkerState) -> bool:
        return ws in self.draining or ws in self.held

    def is_withheld(self, ws: WorkerState) -> bool:
        entry = self.supervised.get(ws) if self.withheld else None
        return entry is not None and entry.rank in self.withheld

    def group_of(self, ws: WorkerState) -> Hashable:
        """Equal for workers that one cancellation takes together."""
        entry = self.supervised.get(ws)
        return entry.rank.section if entry else ws.host

    def writes_copies(self, ws: WorkerState) -> bool:
        entry = self.supervised.get(ws)
        return entry is not None and entry.identity.writes_copies

    def vouches(self, ws: WorkerState) -> bool:
        entry = self.supervised.get(ws)
        return entry is not None and entry.identity.vouches

    def rejoins(self, ws: WorkerState) -> bool:
        entry = self.supervised.get(ws)
        return entry is not None and entry.identity.rejoins

    def status_for(self, ws: WorkerState, own: Status) -> Status:
        """The worker's `own` status, unless its section gives a reason to send it nothing."""
        entry = self.supervised.get(ws)
        if entry is None:
            return own
        entry.own_status, section = own, entry.rank.section
        if own not in (Status.running, Status.paused):
            return own
        if section.state is State.DRAINING or entry.rank.leave or entry.rank.gone:
            self.draining.add(ws)
            return Status.closing_gracefully
        return Status.paused if section.on_hold or ws in self.held else own
