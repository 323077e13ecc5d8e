"""Scattered data, which no task can compute again."""

from __future__ import annotations

import asyncio
import hashlib
from collections.abc import Awaitable, Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any

from dask.typing import Key
from distributed.protocol import Serialized
from distributed.scheduler import TaskState, WorkerState

from elastic_mpi.core.keeping import BIG
from elastic_mpi.engine.parcel import pack_value, size_of
from elastic_mpi.store.records import Frame

if TYPE_CHECKING:
    from elastic_mpi.engine.scheduler import PoolScheduler


class Scattering:
    def __init__(self, scheduler: PoolScheduler) -> None:
        self._scheduler = scheduler
        self._arriving: dict[Key, tuple[Sequence[Frame], str]] = {}  # with their fingerprints

    async def scatter(
        self,
        data: dict[Key, Serialized],
        client: str,
        to_workers: Callable[[], Awaitable[list[Key]]],
        anywhere: bool,
    ) -> list[Key]:
        scheduler = self._scheduler
        packed = {key: pack_value(value) for key, value in data.items()}
        prints = await asyncio.to_thread(lambda: list(map(_fingerprint, packed.values())))
        arriving = dict(zip(packed, zip(packed.values(), prints, strict=True), strict=True))
        self._arriving.update(arriving)
        try:
            alone = anywhere and self._fits(sum(map(size_of, packed.values())) + 256 * len(packed))
            if scheduler.running or not alone:
                try:
                    return await to_workers()
                except (OSError, KeyError):  # a worker has left meanwhile
                    if not alone:
                        raise
            self._arriving.update(arriving)
            sizes = {key: size_of(frames) for key, frames in packed.items()}
            scheduler.update_data(who_has={key: [] for key in data}, nbytes=sizes, client=client)
            return list(data)
        finally:
            for key in data:
                self._arriving.pop(key, None)

    def announced(self, ts: TaskState, holders: Iterable[str]) -> None:
        """Data has been put on these workers. It replaces whatever had its name."""
        scheduler = self._scheduler
        frames, fingerprint = self._arriving.get(ts.key, (None, None))
        if fingerprint is None or fingerprint != scheduler.resume.fingerprints.get(ts):
            stale = [ws for ws in ts.who_has or () if ws.address not in holders]
            scheduler.forget_result(ts)
            scheduler.resume.fingerprints[ts] = fingerprint
        else:
            stale = []
        if ts not in scheduler.keeper.copies:
            if frames is not None and (not holders or self._fits(size_of(frames))):
                scheduler.keeper.keep(ts, frames)
            else:
                scheduler.copier.protect(ts, scheduler.workers[next(iter(holders))])
        if not ts.who_has:
            scheduler.keeper.take_over(ts)
        for ws in stale:
            if ws is not scheduler.keeper.stand_in:
                scheduler.remove_replica(ts, ws)
                order = {
                    "op": "remove-replicas",
                    "keys": [ts.key],
                    "stimulus_id": "scattered-again",
                }
                scheduler.worker_send(ws.address, order)

    def _fits(self, nbytes: int) -> bool:
        keeper = self._scheduler.keeper
        in_memory = keeper.vault.broken and keeper.vault.used + nbytes <= 8 * BIG
        return keeper.enabled and (nbytes <= keeper.vault.room or in_memory)

    def last_words(self, ws: WorkerState) -> list[dict[str, Any]]:
        """What clients must be told of the scattered data that only this worker has."""
        messages = []
        for ts in ws.has_what:
            if ts.run_spec or ts in self._scheduler.keeper.copies or len(ts.who_has or ()) > 1:
                continue
            doomed = {ts}
            stack = [ts]
            while stack:
                unfinished = {
                    dts for dts in stack.pop().dependents if dts.state not in ("memory", "erred")
                }
                stack += unfinished - doomed
                doomed |= unfinished
            text = (
                f"The scattered data {ts.key!r} was lost with section "
                f"{self._scheduler.roster.place_of(ws).section}, and had not been kept. Scatter it "
                "again, and see that keeping is on and --keep-limit has room for it."
            )
            keys = [other.key for other in doomed]
            messages.append(
                {"op": "cancelled-keys", "keys": keys, "reason": "scattered data lost", "msg": text}
            )
        return messages


def _fingerprint(frames: Sequence[Frame]) -> str:
    digest = hashlib.sha256()
    for frame in frames:
        digest.update(b"%d:" % size_of([frame]))
        digest.update(frame)
    return digest.hexdigest()[:32]
