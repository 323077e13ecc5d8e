"""Keeps a copy of scattered data, which no task can compute again."""

from __future__ import annotations

import asyncio
import hashlib
import secrets
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple

from dask.typing import Key
from distributed.comm import Comm
from distributed.core import error_message
from distributed.protocol import Serialized
from xxhash import xxh3_128

from elastic_mpi.core.results.cost import BIG
from elastic_mpi.engine import wire
from elastic_mpi.engine.packing import pack_value, size_of
from elastic_mpi.engine.scheduler.results.copier import Copier
from elastic_mpi.engine.scheduler.results.irreplaceable import Irreplaceable
from elastic_mpi.engine.scheduler.results.keeper import Keeper
from elastic_mpi.engine.scheduler.results.tracker import ResultTracker
from elastic_mpi.engine.scheduler.resume import Resume
from elastic_mpi.engine.scheduler.resume.origins import content_of, origin_of_scattered
from elastic_mpi.engine.scheduler.state.handlers import Handler, wrap_handler
from elastic_mpi.engine.scheduler.state.pool import PoolState
from elastic_mpi.engine.scheduler.state.records import TaskRecord, WorkerRecord
from elastic_mpi.store.results.records import Frame

TRIES = 3
WRITE_TIMEOUT = 1.0
ToWorkers = Callable[[], Awaitable[list[Key]]]


class _Arriving(NamedTuple):
    frames: Sequence[Frame]
    content: str  # This is their hash.


# Dask's `scatter` does not pass its data on to `update_data`. Each call has a context of its own.
_arriving: ContextVar[dict[Key, _Arriving] | None] = ContextVar("arriving", default=None)


class Scattering:
    def __init__(
        self,
        state: PoolState,
        resume: Resume,
        keeper: Keeper,
        copier: Copier,
        tracker: ResultTracker,
        irreplaceable: Irreplaceable,
    ) -> None:
        self._state = state
        self._scheduler = state.scheduler
        self._store = state.store
        self._resume = resume
        self._keeper = keeper
        self._copier = copier
        self._tracker = tracker
        self._irreplaceable = irreplaceable
        wrap_handler(state.scheduler, "update_data", _answer_direct_scatter)

    async def scatter(
        self, data: dict[Key, Serialized], client: str, to_workers: ToWorkers, *, anywhere: bool
    ) -> list[Key]:
        """Scatter data and write it, since the client lets go of it on return."""
        if self._store.is_behind:
            await self._store.flush()
        packed = {key: pack_value(value) for key, value in data.items()}
        # Stored fingerprints were made with SHA-256, which is ten times as slow.
        kind = hashlib.sha256 if self._state.settings.reuses else xxh3_128
        hashes = await asyncio.to_thread(lambda: [_hash_of(f, kind()) for f in packed.values()])
        arriving = dict(zip(packed, map(_Arriving, packed.values(), hashes), strict=True))
        token = _arriving.set(arriving)
        try:
            keys = await self._spread(packed, client, to_workers, anywhere=anywhere)
        finally:
            _arriving.reset(token)
        # A large write takes longer than the scatter, and can follow if no one loss takes the data.
        is_large = sum(map(size_of, packed.values())) > BIG
        self._store.write_soon()
        if not (is_large and await self._would_outlast_coordinator(self._state.tasks.find(keys))):
            await self._store.flush_within(WRITE_TIMEOUT)
        return keys

    async def _would_outlast_coordinator(self, tasks: Iterable[TaskRecord]) -> bool:
        """Return whether a successor would find all of this data on workers of other jobs."""
        sections = self._state.sections
        graph_ids: dict[str, list[tuple[Key, str | None]]] = defaultdict(list)
        for task in tasks:
            holders = self._state.workers.of((task.ts.who_has or set()) - {self._keeper.stand_in})
            for worker in holders:
                rank = worker.supervisor
                if rank and not sections.ends_with_coordinator(rank.section):
                    graph_ids[worker.address].append((task.key, task.graph_id))
                    break
            else:
                return False
        # A successor knows a value by its graph id, which may still be waiting in a stream.
        calls = [
            getattr(self._scheduler.rpc(address), wire.SET_GRAPH_IDS)(graph_ids=of_worker)
            for address, of_worker in graph_ids.items()
        ]
        try:
            await asyncio.gather(*calls)
        except OSError:  # A worker has left.
            return False
        return True

    async def _spread(
        self,
        packed: Mapping[Key, Sequence[Frame]],
        client: str,
        to_workers: ToWorkers,
        *,
        anywhere: bool,
    ) -> list[Key]:
        sizes = {key: size_of(frames) for key, frames in packed.items()}
        needs_no_worker = anywhere and self._fits(sum(sizes.values()) + 256 * len(sizes))
        for tries_left in reversed(range(TRIES)):
            if needs_no_worker and not self._scheduler.running:
                break
            try:
                return await to_workers()
            except (OSError, KeyError):  # A worker has left meanwhile.
                if not needs_no_worker and not (
                    anywhere and tries_left and self._scheduler.running
                ):
                    raise
        self._scheduler.update_data(
            who_has={key: [] for key in packed}, nbytes=sizes, client=client
        )
        return list(packed)

    def before_update(self, who_has: dict[Key, list[str]]) -> dict[Key, list[str]]:
        """Prepare for Dask's `update_data`, and return its holders less those that have left.

        Dask would take the data for present, and only then stumble over its worker.
        """
        present = {}
        for key, holders in who_has.items():
            addresses = map(self._scheduler.coerce_address, holders)
            present[key] = [address for address in addresses if address in self._scheduler.workers]
            if holders and not present[key]:
                raise ConnectionError(f"The worker that took {key!r} has left. Scatter it again.")
        existing = self._state.tasks.find(who_has)
        self._irreplaceable.forget_now(task.key for task in existing if not self._is_same(task))
        return present

    def after_update(self, who_has: dict[Key, list[str]]) -> None:
        for task in self._state.tasks.find(who_has):
            holders = (self._scheduler.workers[address] for address in who_has[task.key])
            self._on_arrived(task, self._state.workers.of(holders))

    def _on_arrived(self, task: TaskRecord, holders: list[WorkerRecord]) -> None:
        """Take data that has been put on these workers. It replaces whatever had its name."""
        ts = task.ts
        # There are no frames if the data went from the client straight to the workers.
        frames, content = _arriving_for(task) or (None, None)
        stale = set()
        if not self._is_same(task):
            stale = (ts.who_has or set()) - {worker.ws for worker in holders}
            self._tracker.forget(task)
            self._state.tasks.set_graph_id([task], secrets.token_hex(6))
            self._resume.origins.set(task, origin_of_scattered(task.key, content))
        self._keeper.ledger.scattered(task, ts.get_nbytes())
        if not task.copy:
            if frames is not None and (not holders or self._has_room_for(frames)):
                self._keeper.keep(task, frames)
            else:
                self._copier.protect(task, holders[0])
        for worker in holders:
            if task.graph_id and worker.supervisor:
                self._scheduler.worker_send(worker.address, wire.graph_id(task.key, task.graph_id))
        if not ts.who_has:
            self._keeper.step_in(task)
        for ws in stale - {self._keeper.stand_in}:
            self._scheduler.remove_replica(ts, ws)
            order = {"op": "remove-replicas", "keys": [task.key], "stimulus_id": "scattered-again"}
            self._scheduler.worker_send(ws.address, order)

    def _is_same(self, task: TaskRecord) -> bool:
        arriving = _arriving_for(task)
        return arriving is not None and arriving.content == content_of(task)

    def _has_room_for(self, frames: Sequence[Frame]) -> bool:
        return self._fits(size_of(frames)) and not (self._store.is_behind and self._store.stalled)

    def _fits(self, nbytes: int) -> bool:
        in_use = self._store.used - self._store.spares.bytes
        in_memory = self._store.broken and in_use + nbytes <= 8 * BIG
        return self._keeper.enabled and (self._keeper.room.make(nbytes) or in_memory)


async def _answer_direct_scatter(op: str, stock: Handler, comm: Comm, **message: Any) -> Any:
    """Tell a client that its worker has left. Dask would log that as a fault, with a traceback."""
    try:
        return await stock(comm, **message)
    except ConnectionError as error:
        return error_message(error, status="uncaught-error")


def _arriving_for(task: TaskRecord) -> _Arriving | None:
    return (_arriving.get() or {}).get(task.key)


def _hash_of(frames: Sequence[Frame], digest: Any) -> str:
    for frame in frames:
        digest.update(b"%d:" % size_of([frame]))
        digest.update(frame)
    return str(digest.hexdigest()[:32])
