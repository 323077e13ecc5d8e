"""Which rank each of Dask's workers belongs to, and what its section's state means for it."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass

from distributed.core import Status
from distributed.scheduler import WorkerState

from elastic_mpi.core.pool.attempts import Place
from elastic_mpi.core.pool.sections import PoolSection, Rank, SectionState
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
    last_begun: int | None = None  # a run id


class Roster:
    def __init__(self) -> None:
        self.supervised: dict[WorkerState, Supervised] = {}
        self.guests: dict[WorkerState, Rank] = {}  # stock workers, which a rank's Nanny started
        self.draining: set[WorkerState] = set()
        self.held: dict[WorkerState, set[str]] = {}  # they may be replaced, for these purposes
        self.withheld: set[Rank] = set()  # from narrow tasks, for wide ones
        self.in_section: dict[str, set[WorkerState]] = {}  # these two have all workers
        self.on_host: dict[str, set[WorkerState]] = {}
        self._withheld_workers: set[WorkerState] = set()
        self._by_rank: dict[Rank, WorkerState] = {}
        self._guests_by_rank: dict[Rank, list[WorkerState]] = {}

    def add(self, ws: WorkerState, rank: Rank, identity: Identity) -> None:
        self.supervised[ws] = Supervised(rank, identity, rank.place, ws.status)
        self._by_rank[rank] = ws
        if rank in self.withheld:
            self._withheld_workers.add(ws)
        self._index(ws)

    def add_guest(self, ws: WorkerState, rank: Rank) -> None:
        self.guests[ws] = rank
        self._guests_by_rank.setdefault(rank, []).append(ws)
        self._index(ws)

    def add_stock(self, ws: WorkerState) -> None:
        self._index(ws)

    def _index(self, ws: WorkerState) -> None:
        place = self.place_of(ws)
        self.in_section.setdefault(place.section, set()).add(ws)
        self.on_host.setdefault(place.host, set()).add(ws)

    def remove(self, ws: WorkerState) -> Supervised | None:
        place = self.place_of(ws)
        for index, name in (self.in_section, place.section), (self.on_host, place.host):
            index.get(name, set()).discard(ws)
            if not index.get(name):
                index.pop(name, None)
        self.draining.discard(ws)
        self._withheld_workers.discard(ws)
        self.held.pop(ws, None)
        if rank := self.guests.pop(ws, None):
            self._guests_by_rank[rank].remove(ws)
            if not self._guests_by_rank[rank]:
                del self._guests_by_rank[rank]
        if entry := self.supervised.pop(ws, None):
            del self._by_rank[entry.rank]
        return entry

    def worker_of(self, rank: Rank) -> WorkerState | None:
        return self._by_rank.get(rank)

    def workers_of(self, section: PoolSection) -> list[WorkerState]:
        return [ws for rank in section.ranks.values() if (ws := self._by_rank.get(rank))]

    def rank_of(self, ws: WorkerState) -> Rank | None:
        """Of a guest too."""
        return entry.rank if (entry := self.supervised.get(ws)) else self.guests.get(ws)

    def guests_of(self, rank: Rank) -> list[WorkerState]:
        return self._guests_by_rank.get(rank, [])

    def all_of(self, section: PoolSection) -> list[WorkerState]:
        """Its workers and its guests."""
        guests = (ws for rank in section.ranks.values() for ws in self.guests_of(rank))
        return [*self.workers_of(section), *guests] if self.guests else self.workers_of(section)

    def place_of(self, ws: WorkerState) -> Place:
        if entry := self.supervised.get(ws):
            return entry.place
        return self.guests[ws].place if ws in self.guests else Place(STOCK_WORKERS, None, ws.host)

    def name_of(self, ws: WorkerState) -> str:
        """For people."""
        return f"worker {ws.name} on {self.place_of(ws).host}"

    def is_leaving(self, ws: WorkerState) -> bool:
        return ws in self.draining or ws in self.held

    def is_withheld(self, ws: WorkerState) -> bool:
        return bool(self._withheld_workers) and ws in self._withheld_workers

    def withholds_any(self, workers: set[WorkerState]) -> bool:
        return bool(workers & self._withheld_workers)

    def not_withheld(self, workers: set[WorkerState]) -> set[WorkerState]:
        return workers - self._withheld_workers

    def withhold(self, ranks: set[Rank]) -> None:
        """These, and no others."""
        changed = filter(None, map(self._by_rank.get, ranks ^ self.withheld))
        self._withheld_workers.symmetric_difference_update(changed)
        self.withheld = ranks

    def group_of(self, ws: WorkerState) -> Hashable:
        """Equal for workers that one cancellation takes together."""
        return rank.section if (rank := self.rank_of(ws)) else ws.host

    def has_rank(self, ws: WorkerState) -> bool:
        return ws in self.supervised

    def status_for(self, ws: WorkerState, own: Status) -> Status:
        """The worker's `own` status, unless its section gives a reason to send it nothing."""
        if entry := self.supervised.get(ws):
            entry.own_status = own
        if (rank := self.rank_of(ws)) is None or own not in (Status.running, Status.paused):
            return own
        if rank.section.state is SectionState.DRAINING or rank.leave or rank.gone:
            self.draining.add(ws)
            return Status.closing_gracefully
        return Status.paused if entry and (rank.section.on_hold or ws in self.held) else own
