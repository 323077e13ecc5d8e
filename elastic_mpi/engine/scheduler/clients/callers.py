"""Which worker is behind a connection to the scheduler, or behind a client. Dask does not know."""

from __future__ import annotations

import asyncio
import time
from typing import Any
from weakref import WeakKeyDictionary

from distributed import Scheduler
from distributed.comm import Comm
from distributed.core import Status
from distributed.scheduler import WorkerState

from elastic_mpi.engine import wire
from elastic_mpi.engine.comm.gone import Gone

HANG_UP_TIMEOUT = 5.0


class Callers:
    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler, self._gone = scheduler, Gone()
        self._heartbeats: WeakKeyDictionary[Comm, str] = WeakKeyDictionary()
        self._by_id: dict[str, WorkerState] = {}
        self._homes: dict[str, set[WorkerState]] = {}  # workers of one process share a client
        self._clients: dict[WorkerState, set[str]] = {}
        self._take_heartbeat = scheduler.handlers["heartbeat_worker"]
        self._log_event = scheduler.stream_handlers["log-event"]
        self._add_client = scheduler.handlers["register-client"]
        scheduler.handlers["register-client"] = self._client_came
        scheduler.handlers["heartbeat_worker"] = self._heartbeat
        scheduler.stream_handlers["log-event"] = self._event

    def is_gone(self, comm: Comm) -> bool:
        """Whether it belongs to a worker that has left. It may be open all the same."""
        return self._id_behind(comm) in self._gone

    def worker_behind(self, comm: Comm) -> WorkerState | None:
        if (id := self._id_behind(comm)) is None:
            return None
        if id not in self._by_id:
            self._by_id = {ws.server_id: ws for ws in self._scheduler.workers.values()}
        return self._by_id.get(id)

    def homes_of(self, client: str) -> set[WorkerState]:
        return self._homes.get(client, set())

    def awaits_home(self, client: str) -> bool:
        """A worker's news of its client travels apart from that client's first graphs."""
        is_there = client in self._scheduler.clients
        return is_there and client.startswith(wire.WORKER_CLIENT) and client not in self._homes

    def is_leaving(self, client: str) -> bool:
        return any(ws.status not in (Status.running, Status.paused) for ws in self.homes_of(client))

    def add_client(self, client: str, ws: WorkerState) -> None:
        self._homes.setdefault(client, set()).add(ws)
        self._clients.setdefault(ws, set()).add(client)

    def worker_rejoined(self, ws: WorkerState, client: str | None) -> None:
        self._gone.discard(ws.server_id)  # if this is its second try
        if client:
            self.add_client(client, ws)

    def client_left(self, client: str) -> None:
        for ws in self._homes.pop(client, ()):
            self._clients[ws].remove(client)

    def worker_left(self, ws: WorkerState) -> None:
        self._gone.add(ws.server_id)
        self._by_id.pop(ws.server_id, None)
        for client in self._clients.pop(ws, ()):
            self._homes[client].remove(ws)
            if not self._homes[client]:
                del self._homes[client]
                if stream := self._scheduler.client_comms.get(client):
                    stream.abort()  # Dask then removes it, as it does any client that has died

    def _id_behind(self, comm: Comm) -> str | None:
        return comm.remote_info.get(wire.CALLER) or self._heartbeats.get(comm)

    async def _client_came(self, comm: Comm, client: str, **rest: Any) -> Any:
        """One that closes as it reconnects can come twice, and Dask mixes the two streams up."""
        deadline = time.monotonic() + HANG_UP_TIMEOUT
        while (older := self._scheduler.client_comms.get(client)) and time.monotonic() < deadline:
            older.abort()
            await asyncio.sleep(0.01)
        return await self._add_client(comm=comm, client=client, **rest)

    def _heartbeat(self, comm: Comm, address: str, **message: Any) -> Any:
        """All that gives away a stock worker's connection, or one of an earlier release."""
        ws = self._scheduler.workers.get(address)
        if wire.CALLER in comm.remote_info and ws is None:  # Dask's answer would close it
            comm.abort()
            return Status.dont_reply
        if wire.CALLER not in comm.remote_info and ws:
            self._heartbeats[comm] = ws.server_id
        if by_span := message.get("extensions", {}).get("spans"):  # some may be a predecessor's
            known = self._scheduler.extensions["spans"].spans
            message["extensions"]["spans"] = {k: v for k, v in by_span.items() if k[1] in known}
        return self._take_heartbeat(address=address, **message)

    def _event(self, worker: str, topic: Any, msg: Any, **rest: Any) -> None:
        ws = self._scheduler.workers.get(worker)
        if ws and topic == "worker-get-client" and msg["client"].startswith(wire.WORKER_CLIENT):
            self.add_client(msg["client"], ws)
        self._log_event(worker=worker, topic=topic, msg=msg, **rest)
