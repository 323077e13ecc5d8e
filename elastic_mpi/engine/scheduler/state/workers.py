"""The table of workers, and the one way to withhold a worker from new tasks."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

from distributed import Scheduler
from distributed.core import Status
from distributed.scheduler import WorkerState

from elastic_mpi.core.pool.attempts import Place
from elastic_mpi.core.pool.sections import PoolSection, Rank, SectionState
from elastic_mpi.engine import wire
from elastic_mpi.engine.scheduler.state.events import Events
from elastic_mpi.engine.scheduler.state.records import (
    STOCK_WORKERS,
    TO_BE_REPLACED,
    Withhold,
    WorkerRecord,
)

_PAUSING = TO_BE_REPLACED | {Withhold.SECTION_ON_HOLD}


class WorkerTable:
    """Has a record for exactly those workers that Dask has and is not removing.

    Its indexes hold Dask's `WorkerState`, so that they combine with Dask's own sets.
    """

    def __init__(self, scheduler: Scheduler, events: Events) -> None:
        self._scheduler = scheduler
        self._events = events
        self._records: dict[int, WorkerRecord] = {}
        self._by_rank: dict[Rank, list[WorkerRecord]] = {}
        self.in_section: dict[str, set[WorkerState]] = {}
        self.on_host: dict[str, set[WorkerState]] = {}
        self.withheld: dict[Withhold, set[WorkerState]] = {reason: set() for reason in Withhold}

    def __iter__(self) -> Iterator[WorkerRecord]:
        return iter(self._records.values())

    def __getitem__(self, ws: WorkerState) -> WorkerRecord:
        """Return the record of this very worker. One that is not in the pool gets a blank one."""
        return self._records.get(id(ws)) or WorkerRecord(ws, _stock_place(ws), has_left=True)

    def get(self, address: str) -> WorkerRecord | None:
        ws = self._scheduler.workers.get(address)
        return None if ws is None else self._records.get(id(ws))

    def of(self, workers: Iterable[WorkerState] | None) -> list[WorkerRecord]:
        return [self[ws] for ws in workers] if workers else []

    def of_rank(self, rank: Rank) -> list[WorkerRecord]:
        """Return the rank's supervised worker, or its guests."""
        return list(self._by_rank.get(rank, ()))

    def of_section(self, section: PoolSection) -> list[WorkerRecord]:
        return [worker for rank in section.ranks.values() for worker in self.of_rank(rank)]

    def supervised_by(self, rank: Rank) -> WorkerRecord | None:
        workers = self._by_rank.get(rank)
        return workers[0] if workers and workers[0].identity else None

    def add(
        self, ws: WorkerState, rank: Rank | None, identity: wire.Identity | None
    ) -> WorkerRecord:
        place = rank.place if rank else _stock_place(ws)
        worker = WorkerRecord(ws, place, rank, identity, own_status=ws.status)
        self._records[id(ws)] = worker
        self.in_section.setdefault(place.section, set()).add(ws)
        self.on_host.setdefault(place.host, set()).add(ws)
        if rank:
            self._by_rank.setdefault(rank, []).append(worker)
        self._events.worker_joined(worker)
        return worker

    def remove(self, worker: WorkerRecord) -> None:
        """Drop a worker's record. Whoever still has it can read what the worker had."""
        del self._records[id(worker.ws)]
        worker.has_left = True
        _unindex(self.in_section, worker.place.section, worker.ws)
        _unindex(self.on_host, worker.place.host, worker.ws)
        if worker.rank:
            _unindex(self._by_rank, worker.rank, worker)
        for reason in worker.withheld:
            self.withheld[reason].remove(worker.ws)
        worker.withheld = frozenset()
        self._scheduler.running.discard(worker.ws)
        self._scheduler.idle_task_count.discard(worker.ws)

    def withhold(self, worker: WorkerRecord, reason: Withhold) -> None:
        """Send a worker no more tasks. Those that it has not begun are taken back."""
        if not worker.has_left and reason not in worker.withheld:
            self._set(worker, reason, True)
            self.refresh(worker)
            self._events.worker_withheld(worker, reason)

    def restore(self, worker: WorkerRecord, reason: Withhold) -> None:
        """Drop one reason to withhold a worker, if it has that one."""
        if reason in worker.withheld:
            self._set(worker, reason, False)
            self.refresh(worker)
            self._events.worker_restored(worker, reason)

    def refresh(self, worker: WorkerRecord) -> None:
        """Have Dask take the worker's status anew, by way of `status_for`."""
        self._scheduler.handle_worker_status_change(worker.own_status, worker.ws, "withholding")
        if worker.ws in self._scheduler.running:
            self._scheduler.check_idle_saturated(worker.ws)

    def status_for(self, worker: WorkerRecord, own: Status) -> Status:
        """Note a worker's own status, and return the one that Dask is to see.

        A reserved worker stays "running", because it may be sent the wide task. It is only kept out
        of the workers that have room.
        """
        worker.own_status = own
        rank = worker.rank
        if rank is None or own not in (Status.running, Status.paused):
            return own
        if rank.section.state is SectionState.DRAINING or rank.leave or rank.gone:
            self._set(worker, Withhold.DRAINING, True)
        self._set(worker, Withhold.SECTION_ON_HOLD, bool(worker.identity and rank.section.on_hold))
        if Withhold.DRAINING in worker.withheld:
            return Status.closing_gracefully
        return own if _PAUSING.isdisjoint(worker.withheld) else Status.paused

    def _set(self, worker: WorkerRecord, reason: Withhold, applies: bool) -> None:
        if applies:
            worker.withheld |= {reason}
            self.withheld[reason].add(worker.ws)
        elif reason in worker.withheld:
            worker.withheld -= {reason}
            self.withheld[reason].remove(worker.ws)


def _stock_place(ws: WorkerState) -> Place:
    return Place(STOCK_WORKERS, None, ws.host)


def _unindex(index: dict[Any, Any], name: object, member: object) -> None:
    index[name].remove(member)
    if not index[name]:
        del index[name]
