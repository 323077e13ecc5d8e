"""Admits a worker, finds its rank, and makes its record."""

from __future__ import annotations

from typing import Any

import msgspec
from distributed import Scheduler
from distributed.comm import Comm
from distributed.diagnostics.plugin import SchedulerPlugin
from distributed.scheduler import WorkerState

from elastic_mpi.engine import wire
from elastic_mpi.engine.scheduler.clients.coordination import Coordination
from elastic_mpi.engine.scheduler.state.pool import PoolState
from elastic_mpi.engine.scheduler.state.records import WorkerRecord
from elastic_mpi.engine.scheduler.workers.departures import Departures
from elastic_mpi.engine.scheduler.workers.replacements import Replacements


class WorkerRefused(Exception):
    """A worker may not join. The text is sent to it."""


class Arrivals(SchedulerPlugin):
    name = "elastic-mpi-arrivals"

    def __init__(
        self,
        state: PoolState,
        departures: Departures,
        replacements: Replacements,
        coordination: Coordination,
    ) -> None:
        self._state = state
        self._sections = state.sections
        self._departures = departures
        self._replacements = replacements
        self._coordination = coordination
        self._rejoining: dict[str, tuple[Comm, wire.Holdings]] = {}  # This is by address.

    async def admit(self, comm: Comm, registration: dict[str, Any]) -> None:
        """Prepare a worker's registration for Dask, or raise `WorkerRefused`."""
        holdings = registration.pop("holdings", None)
        if identity := _identity_in(registration["extra"]):
            rank = self._sections.rank_of(identity.peer)
            if rank and (predecessor := self._state.workers.supervised_by(rank)):
                await self._departures.remove(predecessor)
            if rank is None or rank.gone:
                raise WorkerRefused(wire.RANK_GIVEN_UP)
            if registration["name"] in self._state.scheduler.aliases:
                registration["name"] = f"{registration['name']}@{identity.peer[:6]}"
        if holdings is not None:
            self._rejoining[registration["address"]] = comm, holdings

    def add_worker(self, scheduler: Scheduler, worker: str) -> None:
        # Dask calls this when it knows the worker, and before it gives it a task.
        ws = scheduler.workers[worker]
        identity = _identity_in(ws.extra)
        peer, serial = (identity.peer, identity.serial) if identity else _host_of_guest(ws)
        rank = self._sections.rank_of(peer)
        record = self._state.workers.add(ws, rank, identity if rank else None)
        if rank:
            self._sections.worker_joined(rank, serial)
        if worker in self._rejoining:
            self._rejoin(record, *self._rejoining.pop(worker))
        scheduler.check_idle_saturated(ws)  # Dask has done so before the worker had a record.

    def _rejoin(self, worker: WorkerRecord, comm: Comm, holdings: wire.Holdings) -> None:
        self._state.events.worker_rejoined(worker, holdings)
        if not self._coordination.reclaim(comm, holdings["locks"]):
            self._replacements.replace(worker, "as a lock that it held has gone to another")


def _host_of_guest(ws: WorkerState) -> tuple[str, int]:
    """Return the peer of a stock worker's rank and the serial of its Nanny, if it has them."""
    peer, serial = ws.extra.get(wire.GUEST_OF) or ("", 0)
    return peer, serial


def _identity_in(extra: dict[str, Any]) -> wire.Identity | None:
    fields = extra.get(wire.IDENTITY)
    if fields is None:
        return None
    version = fields.get("version", 1)
    if version != wire.VERSION:
        raise WorkerRefused(
            f"this worker speaks version {version} to its scheduler, which has {wire.VERSION}. "
            "Use one release of elastic-mpi for the whole pool"
        )
    return msgspec.convert(fields, wire.Identity)
