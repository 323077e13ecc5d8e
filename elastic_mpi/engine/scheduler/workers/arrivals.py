"""Admits a worker, and finds its rank."""

from __future__ import annotations

from typing import Any

import msgspec
from distributed import Scheduler
from distributed.diagnostics.plugin import SchedulerPlugin

from elastic_mpi.engine import wire
from elastic_mpi.engine.scheduler.state.sections import Sections
from elastic_mpi.engine.scheduler.state.workers import Roster
from elastic_mpi.engine.scheduler.workers.departures import Departures


class WorkerRefused(Exception):
    """The text is for the worker."""


class Arrivals(SchedulerPlugin):
    name = "elastic-mpi-arrivals"

    def __init__(self, sections: Sections, roster: Roster, departures: Departures) -> None:
        self._sections, self._roster, self._departures = sections, roster, departures

    async def admit(self, extra: dict[str, Any]) -> wire.Identity | None:
        """Make way for a worker that registers. None for a stock one. Raises `WorkerRefused`."""
        if (identity := _identity_in(extra)) is None:
            return None
        rank = self._sections.rank_of(identity.peer)
        if rank and (predecessor := self._roster.worker_of(rank)):
            await self._departures.remove(predecessor)
        if rank is None or rank.gone:
            raise WorkerRefused(wire.RANK_GIVEN_UP)
        return identity

    def add_worker(self, scheduler: Scheduler, worker: str) -> None:
        """Dask calls this when it knows the worker, and before it gives it a task."""
        ws = scheduler.workers[worker]
        if (identity := _identity_in(ws.extra)) and (rank := self._sections.rank_of(identity.peer)):
            self._roster.add(ws, rank, identity)
            self._sections.worker_joined(rank, identity.serial)
        elif (ids := ws.extra.get(wire.GUEST_OF)) and (rank := self._sections.rank_of(ids[0])):
            self._roster.add_guest(ws, rank)
            self._sections.worker_joined(rank, ids[1])
        else:
            self._roster.add_stock(ws)


def _identity_in(extra: dict[str, Any]) -> wire.Identity | None:
    if (fields := extra.get(wire.IDENTITY)) is None:
        return None
    if (version := fields.get("version", 1)) != wire.VERSION:
        raise WorkerRefused(
            f"this worker speaks version {version} to its scheduler, which has {wire.VERSION}. "
            "Use one release of elastic-mpi for the whole pool"
        )
    return msgspec.convert(fields, wire.Identity)
