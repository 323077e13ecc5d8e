"""Gets a result out of its section when it did not come with the news of its task's end."""

from __future__ import annotations

import asyncio
import contextlib
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

from distributed import Scheduler
from distributed.comm import CommClosedError
from distributed.scheduler import TaskState, WorkerState
from distributed.worker import get_data_from_worker

from elastic_mpi.config.units import format_size
from elastic_mpi.core.keeping import Destination, destination_for
from elastic_mpi.engine.keeping.holders import Holders
from elastic_mpi.engine.keeping.keeper import Keeper
from elastic_mpi.engine.keeping.shuffles import can_keep
from elastic_mpi.engine.packing import pack_value, size_of
from elastic_mpi.store.copies import CopyStore
from elastic_mpi.store.pool_log import PoolLog

BATCH_BYTES = 32 * 2**20
BATCH_RESULTS = 1000
BYTES_IN_FLIGHT = 128 * 2**20
SLOW_AFTER = 2.0  # a fetch from a worker whose task holds the GIL must not hold up the others
MIRROR_PATIENCE = 60.0
PEER_FILL = 0.5  # of its memory: below where it would spill
RETRY_EVERY = 1.0


@dataclass(eq=False)
class _Fetch:
    began_at: float
    tasks: set[TaskState] = field(default_factory=set)
    nbytes: int = 0


class Copier:
    def __init__(
        self, scheduler: Scheduler, holders: Holders, store: CopyStore, keeper: Keeper, log: PoolLog
    ) -> None:
        self._scheduler, self._holders, self._log = scheduler, holders, log
        self._store, self._keeper = store, keeper
        self.protected: set[TaskState] = set()  # worth a copy, and with none in the keeper
        self.mirrored: set[TaskState] = set()
        self._pending: dict[WorkerState, dict[TaskState, None]] = {}  # by the worker to ask
        self._fetches: dict[WorkerState, _Fetch] = {}
        self._fetching: dict[TaskState, _Fetch] = {}
        self._mirroring: dict[TaskState, tuple[WorkerState, float]] = {}
        self._incoming: Counter[WorkerState] = Counter()
        self._without_room: set[TaskState] = set()
        self._unpicklable: set[TaskState] = set()
        self._mirrors_will_do = True
        self._retry_due = 0.0
        self._last_room: object = None

    @property
    def busy(self) -> bool:
        return bool(self._pending or self._fetches or self._mirroring)

    @property
    def leaves_unkept(self) -> bool:
        return bool(self.protected or self._unpicklable)

    def protect(self, ts: TaskState, source: WorkerState | None = None) -> None:
        if self._keeper.enabled and ts not in self._keeper.copies and can_keep(ts):
            self.protected.add(ts)
            self._queue(ts, source)

    def rescue(self, ws: WorkerState) -> None:
        """Save all that would otherwise leave with a draining worker, the small things first."""
        for ts in sorted(ws.has_what, key=lambda ts: (not ts.who_wants, ts.nbytes)):
            if self._would_be_lost(ts) and ts not in self._without_room:
                self._queue(ts, ws)

    def fetch_mirrors(self) -> None:
        """The coordinator is ending, and a mirror on a worker is of no use to its successor."""
        self._mirrors_will_do = False
        for ts in [*self.mirrored, *self._mirroring]:
            self._stop_mirroring(ts)
            self._queue(ts)

    def has_saved_all(self, ws: WorkerState) -> bool:
        if ws in self._pending or ws in self._fetches:
            return False
        self.rescue(ws)
        return ws not in self._pending and not any(ts in ws.has_what for ts in self._mirroring)

    def give_up(self, ts: TaskState, why: str) -> None:
        self._unpicklable.add(ts)
        self.protected.discard(ts)
        self._log.warn(
            "unpicklable",
            f"The result of {ts.key!r} cannot be pickled ({why}), so it is not kept. If its "
            "section goes it is computed again, and so are others like it.",
        )

    def gained_holder(self, ts: TaskState, ws: WorkerState) -> None:
        if ts in self._mirroring and self._mirroring[ts][0] is ws:
            self._stop_mirroring(ts)
            self.mirrored.add(ts)

    def lost_holder(self, ts: TaskState) -> None:
        if ts in self.protected and ts.who_has:
            self.mirrored.discard(ts)
            self._queue(ts)

    def forget(self, ts: TaskState) -> None:
        """The key may come back with another value, so a copy that is on its way is void."""
        for tasks in (self.protected, self.mirrored, self._without_room, self._unpicklable):
            if tasks:
                tasks.discard(ts)
        if self._fetching and (fetch := self._fetching.pop(ts, None)):
            fetch.tasks.remove(ts)
        if self._mirroring:
            self._stop_mirroring(ts)

    def needs(self, ts: TaskState, ws: WorkerState, dropped: Collection[WorkerState]) -> bool:
        """Whether dropping this replica as well would leave a result in one section."""
        if ts not in self.protected:
            return False
        others = (other for other in ts.who_has or () if other is not ws and other not in dropped)
        return len(set(map(self._holders.group_of, others))) < 2

    def tick(self, now: float) -> None:
        if now >= self._retry_due:
            self._retry_due = now + RETRY_EVERY
            self._retry(now)
        in_flight = sum(f.nbytes for f in self._fetches.values() if now - f.began_at < SLOW_AFTER)
        draining = self._holders.draining
        for ws in sorted(self._pending, key=lambda ws: ws not in draining):
            if in_flight + self._store.backlog > BYTES_IN_FLIGHT:
                return
            if ws not in self._fetches:
                in_flight += self._serve(ws, now)

    def _queue(self, ts: TaskState, source: WorkerState | None = None) -> None:
        if ts in self._fetching or ts in self._mirroring or ts in self._unpicklable:
            return
        if source := source or next(iter(ts.who_has or ()), None):
            self._without_room.discard(ts)
            self._pending.setdefault(source, {})[ts] = None

    def _retry(self, now: float) -> None:
        for ts, (peer, deadline) in list(self._mirroring.items()):
            if now > deadline or peer not in self._scheduler.running:
                self._stop_mirroring(ts)
                self._queue(ts)
        room = self._store.room, len(self._scheduler.running), int(now // 30)
        if self._without_room and room != self._last_room:
            self._last_room = room
            for ts in list(self._without_room):
                self._queue(ts)

    def _staying_sections(self, ts: TaskState) -> set[object]:
        holders = (ws for ws in ts.who_has or () if ws not in self._holders.draining)
        return set(map(self._holders.group_of, holders))

    def _would_be_lost(self, ts: TaskState) -> bool:
        return ts not in self._keeper.copies and can_keep(ts) and not self._staying_sections(ts)

    def _serve(self, ws: WorkerState, now: float) -> int:
        """Find room for a batch of this worker's results. Returns the bytes that it will send."""
        pending, fetch = self._pending[ws], _Fetch(now)
        reserved = sum(other.nbytes for other in self._fetches.values())
        peers: list[WorkerState] | None = None
        while pending and fetch.nbytes < BATCH_BYTES and len(fetch.tasks) < BATCH_RESULTS:
            ts = next(iter(pending))
            del pending[ts]
            if ts not in ws.has_what or ts in self._fetching or ts in self._mirroring:
                continue
            if ts not in self.protected and not self._would_be_lost(ts):
                continue
            staying = self._staying_sections(ts)
            elsewhere = bool(staying - {self._holders.group_of(ws)})
            peers = self._peers_of(ws) if peers is None else peers
            peer = None if elsewhere else self._roomiest(peers, ts.get_nbytes())
            match destination_for(
                ts.get_nbytes(),
                disk_room=self._store.room - reserved - fetch.nbytes,
                disk_limit=self._store.limit,
                peer=self._mirrors_will_do and (elsewhere or peer is not None),
            ):
                case Destination.DISK:
                    self._fetching[ts] = fetch
                    fetch.tasks.add(ts)
                    fetch.nbytes += ts.get_nbytes()
                case Destination.PEER if peer:
                    self._mirror(ts, peer, now)
                case Destination.PEER:
                    self.mirrored.add(ts)
                case None:
                    self._leave_without_room(ts)
        if not pending:
            del self._pending[ws]
        if fetch.tasks:
            self._fetches[ws] = fetch
            self._scheduler._ongoing_background_tasks.call_soon(self._fetch, ws, fetch)
        return fetch.nbytes

    def _peers_of(self, ws: WorkerState) -> list[WorkerState]:
        """A few of the emptiest workers in other sections."""
        group, running = self._holders.group_of(ws), self._scheduler.running
        others = [peer for peer in running if self._holders.group_of(peer) != group]
        return sorted(others, key=lambda peer: peer.nbytes + self._incoming[peer])[:16]

    def _roomiest(self, peers: list[WorkerState], nbytes: int) -> WorkerState | None:
        def held(peer: WorkerState) -> int:
            return peer.nbytes + self._incoming[peer] + nbytes

        fitting = (p for p in peers if not p.memory_limit or held(p) < PEER_FILL * p.memory_limit)
        return min(fitting, key=held, default=None)

    def _mirror(self, ts: TaskState, peer: WorkerState, now: float) -> None:
        self._mirroring[ts] = peer, now + MIRROR_PATIENCE
        self._incoming[peer] += ts.get_nbytes()
        with contextlib.suppress(CommClosedError):  # it is leaving, and `_retry` finds another
            self._scheduler.request_acquire_replicas(peer.address, [ts.key], stimulus_id="mirror")

    def _stop_mirroring(self, ts: TaskState) -> None:
        if mirror := self._mirroring.pop(ts, None):
            self._incoming[mirror[0]] -= ts.get_nbytes()
            if self._incoming[mirror[0]] <= 0:
                del self._incoming[mirror[0]]

    def _leave_without_room(self, ts: TaskState) -> None:
        self._without_room.add(ts)
        if self._keeper.enabled and not self._store.broken:
            self._log.warn(
                "full",
                f"Some results are not kept: they do not fit in --keep-limit "
                f"({format_size(self._store.limit)}) or in another section's memory. If their "
                "section goes they are computed again. Raise the limit, with --state-dir on a "
                "larger disk.",
            )

    async def _fetch(self, ws: WorkerState, fetch: _Fetch) -> None:
        keys, data = [ts.key for ts in fetch.tasks], {}
        try:
            reply = await get_data_from_worker(self._scheduler.rpc, keys, ws.address)
            if reply["status"] == "OK":
                data = reply["data"]
        except OSError:
            pass  # the worker has left, or they are asked for again below
        except Exception as error:
            for ts in fetch.tasks:
                self.give_up(ts, repr(error))
        missing = [ts for ts in list(fetch.tasks) if not self._keep(ts, data.get(ts.key))]
        if missing:
            await asyncio.sleep(0.2)
        del self._fetches[ws]
        for ts in missing:
            if ts.state == "memory":
                self._queue(ts)

    def _keep(self, ts: TaskState, value: Any) -> bool:
        self._fetching.pop(ts).tasks.remove(ts)
        if value is None:
            return False
        if _is_error(value.header):
            self.give_up(ts, "see its worker's log")
        elif size_of(frames := pack_value(value)) > self._store.room:
            ts.set_nbytes(max(ts.nbytes, size_of(frames)))  # or it would be fetched in vain again
            self._leave_without_room(ts)
        elif ts not in self._keeper.copies:
            self._keeper.keep(ts, frames)
            self.forget(ts)
        return True


def _is_error(header: dict[str, Any]) -> bool:
    return header.get("serializer") == "error" or any(map(_is_error, header.get("sub-headers", ())))
