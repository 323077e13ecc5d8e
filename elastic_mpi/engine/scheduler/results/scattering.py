"""Scattered data, which no task can compute again."""

from __future__ import annotations

import asyncio
import hashlib
import secrets
from collections.abc import Awaitable, Callable, Iterable, Sequence
from typing import Any

from dask.typing import Key
from distributed import Scheduler
from distributed.protocol import Serialized
from distributed.scheduler import TaskState, WorkerState

from elastic_mpi.core.results.cost import BIG
from elastic_mpi.core.results.ledger import Ledger
from elastic_mpi.engine import wire
from elastic_mpi.engine.carried import CarriedArguments, Scattered
from elastic_mpi.engine.packing import pack_value, size_of
from elastic_mpi.engine.scheduler.results.copier import Copier
from elastic_mpi.engine.scheduler.results.irreplaceable import Irreplaceable
from elastic_mpi.engine.scheduler.results.keeper import Keeper
from elastic_mpi.engine.scheduler.results.loss_reports import report_of_loss
from elastic_mpi.engine.scheduler.results.tracker import ResultTracker
from elastic_mpi.engine.scheduler.resume.fingerprints import of_scattered
from elastic_mpi.engine.scheduler.resume.origins import Origin
from elastic_mpi.engine.scheduler.resume.retention import Retention
from elastic_mpi.engine.scheduler.state.holders import Holders
from elastic_mpi.store.results.copies import CopyStore
from elastic_mpi.store.results.records import Frame

TRIES = 3
WRITE_TIMEOUT = 1.0


class Scattering:
    def __init__(
        self,
        scheduler: Scheduler,
        ledger: Ledger[TaskState],
        holders: Holders,
        store: CopyStore,
        resume: Retention,
        keeper: Keeper,
        copier: Copier,
        results: ResultTracker,
        irreplaceable: Irreplaceable,
        carried: CarriedArguments,
    ) -> None:
        self._scheduler, self._ledger, self._carried = scheduler, ledger, carried
        self._holders, self._store, self._resume, self._keeper = holders, store, resume, keeper
        self._copier, self._results, self._irreplaceable = copier, results, irreplaceable

    async def scatter(
        self,
        data: dict[Key, Serialized],
        client: str,
        to_workers: Callable[[], Awaitable[list[Key]]],
        anywhere: bool,
    ) -> list[Key]:
        """The client lets go of the data on return, so it should be on disk by then."""
        keys = await self._spread(data, client, to_workers, anywhere)
        await self._store.flush_within(WRITE_TIMEOUT)
        return keys

    async def _spread(
        self,
        data: dict[Key, Serialized],
        client: str,
        to_workers: Callable[[], Awaitable[list[Key]]],
        anywhere: bool,
    ) -> list[Key]:
        scheduler = self._scheduler
        if self._store.is_behind:
            await self._store.flush()
        packed = {key: pack_value(value) for key, value in data.items()}
        hashes = await asyncio.to_thread(lambda: list(map(_hash_of, packed.values())))
        arriving = dict(zip(packed, map(Scattered, packed.values(), hashes), strict=True))
        alone = anywhere and self._fits(sum(map(size_of, packed.values())) + 256 * len(packed))
        for tries_left in reversed(range(TRIES)):
            if alone and not scheduler.running:
                break
            try:
                with self._carried.scattering(arriving):
                    return await to_workers()
            except (OSError, KeyError):  # a worker has left meanwhile
                if not alone and not (anywhere and tries_left and scheduler.running):
                    raise
        sizes = {key: size_of(frames) for key, frames in packed.items()}
        with self._carried.scattering(arriving):
            scheduler.update_data(who_has={key: [] for key in data}, nbytes=sizes, client=client)
        return list(data)

    def without_the_departed(self, who_has: dict[Key, list[str]]) -> dict[Key, list[str]]:
        """Dask would take the data for present, and only then stumble over its worker."""
        scheduler, present = self._scheduler, {}
        for key, holders in who_has.items():
            addresses = map(scheduler.coerce_address, holders)
            present[key] = [address for address in addresses if address in scheduler.workers]
            if holders and not present[key]:
                raise ConnectionError(f"The worker that took {key!r} has left. Scatter it again.")
        return present

    def make_way(self, keys: Iterable[Key]) -> None:
        """Data is arriving under these names."""
        tasks, arriving = self._scheduler.tasks, self._carried.scattered
        self._irreplaceable.make_way(
            key for key in keys if key in tasks and not self._is_same(tasks[key], arriving.get(key))
        )

    def arrived(self, ts: TaskState, holders: Sequence[str], data: Scattered | None) -> None:
        """Data has been put on these workers. It replaces whatever had its name.

        `data` is None if it went from the client straight to the workers.
        """
        scheduler = self._scheduler
        frames, content = data or (None, None)
        if self._is_same(ts, data):
            stale = []
        else:
            stale = [ws for ws in ts.who_has or () if ws.address not in holders]
            self._results.forget(ts)
            self._resume.graph_ids.give([ts], secrets.token_hex(6))
            fingerprint = of_scattered(ts.key, content)
            self._resume.origins.set(
                ts, Origin(fingerprint, content=content) if fingerprint else None
            )
        self._ledger.scattered(ts, ts.get_nbytes())
        if ts not in self._keeper.copies:
            if frames is not None and (not holders or self._takes(frames)):
                self._keeper.keep(ts, frames)
            else:
                self._copier.protect(ts, scheduler.workers[holders[0]])
        graph_id = self._resume.graph_ids.of(ts)
        for address in holders:
            if graph_id and self._holders.has_rank(scheduler.workers[address]):
                scheduler.worker_send(address, wire.graph_id(ts.key, graph_id))
        if not ts.who_has:
            self._keeper.take_over(ts)
        for ws in stale:
            if ws is not self._keeper.stand_in:
                scheduler.remove_replica(ts, ws)
                order = {
                    "op": "remove-replicas",
                    "keys": [ts.key],
                    "stimulus_id": "scattered-again",
                }
                scheduler.worker_send(ws.address, order)

    def _is_same(self, ts: TaskState, data: Scattered | None) -> bool:
        return data is not None and data.content == self._resume.origins.content_of(ts)

    def _takes(self, frames: Sequence[Frame]) -> bool:
        return self._fits(size_of(frames)) and not (self._store.is_behind and self._store.stalled)

    def _fits(self, nbytes: int) -> bool:
        in_memory = self._store.broken and self._store.used + nbytes <= 8 * BIG
        return self._keeper.enabled and (nbytes <= self._keeper.room or in_memory)

    def reports_of_loss(self, ws: WorkerState, section: str) -> list[dict[str, Any]]:
        """What clients must be told of the scattered data that only this worker has."""
        return [
            report_of_loss(ts, f"was lost with section {section}, and had not been kept")
            for ts in ws.has_what
            if not ts.run_spec and ts not in self._keeper.copies and ts.who_has == {ws}
        ]


def _hash_of(frames: Sequence[Frame]) -> str:
    digest = hashlib.sha256()
    for frame in frames:
        digest.update(b"%d:" % size_of([frame]))
        digest.update(frame)
    return digest.hexdigest()[:32]
