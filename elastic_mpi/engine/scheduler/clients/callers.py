"""Knows which worker is behind a connection to the scheduler, or behind a client. Dask does not."""

from __future__ import annotations

import asyncio
import time
from typing import Any
from weakref import WeakKeyDictionary

from distributed.comm import Comm
from distributed.core import Status

from elastic_mpi.engine import wire
from elastic_mpi.engine.comm.gone import DepartedPeers
from elastic_mpi.engine.scheduler.state.handlers import Handler, wrap_handler
from elastic_mpi.engine.scheduler.state.pool import PoolState
from elastic_mpi.engine.scheduler.state.records import WorkerRecord

HANG_UP_TIMEOUT = 5.0


class Callers:
    def __init__(self, state: PoolState) -> None:
        self._state = state
        self._scheduler = scheduler = state.scheduler
        self._gone = DepartedPeers()
        self._by_id: dict[str, WorkerRecord] = {}
        self._stock_ids: WeakKeyDictionary[Comm, str] = WeakKeyDictionary()
        self._homes: dict[str, set[WorkerRecord]] = {}  # Workers of one process share a client.
        self._stock_heartbeat = scheduler.handlers["heartbeat_worker"]
        self._stock_log_event = scheduler.stream_handlers["log-event"]
        wrap_handler(scheduler, "register-client", self._register_client)
        scheduler.handlers["heartbeat_worker"] = self._heartbeat
        scheduler.stream_handlers["log-event"] = self._log_event
        state.events.worker_joined.subscribe(self._on_worker_joined)
        state.events.worker_rejoined.subscribe(self._on_worker_rejoined)
        state.events.worker_leaving.subscribe(self._on_worker_leaving)

    def is_gone(self, comm: Comm) -> bool:
        """Return whether a connection is that of a worker that has left. It may still be open."""
        return self._id_behind(comm) in self._gone

    def worker_behind(self, comm: Comm) -> WorkerRecord | None:
        return self._by_id.get(self._id_behind(comm) or "")

    def homes_of(self, client: str) -> set[WorkerRecord]:
        return self._homes.get(client, set())

    def awaits_home(self, client: str) -> bool:
        """Return whether a worker's client has come ahead of the news whose it is."""
        is_there = client in self._scheduler.clients
        return is_there and client.startswith(wire.WORKER_CLIENT) and client not in self._homes

    def is_leaving(self, client: str) -> bool:
        staying = Status.running, Status.paused
        return any(worker.ws.status not in staying for worker in self.homes_of(client))

    def add_client(self, client: str, worker: WorkerRecord) -> None:
        self._homes.setdefault(client, set()).add(worker)
        worker.client_ids |= {client}

    def on_client_left(self, client: str) -> None:
        for worker in self._homes.pop(client, ()):
            worker.client_ids -= {client}

    def _on_worker_joined(self, worker: WorkerRecord) -> None:
        self._by_id[worker.ws.server_id] = worker

    def _on_worker_rejoined(self, worker: WorkerRecord, holdings: wire.Holdings) -> None:
        self._gone.discard(worker.ws.server_id)  # This may be its second try.
        if holdings["client"]:
            self.add_client(holdings["client"], worker)

    def _on_worker_leaving(self, worker: WorkerRecord, _was_expected: bool) -> None:
        self._gone.add(worker.ws.server_id)
        self._by_id.pop(worker.ws.server_id, None)
        for client in worker.client_ids:
            self._homes[client].remove(worker)
            if not self._homes[client]:
                del self._homes[client]
                if stream := self._scheduler.client_comms.get(client):
                    stream.abort()  # Dask then removes it, as it does any client that has died.

    def _id_behind(self, comm: Comm) -> str | None:
        return comm.remote_info.get(wire.CALLER) or self._stock_ids.get(comm)

    async def _register_client(
        self, _: str, stock: Handler, comm: Comm, client: str, **message: Any
    ) -> Any:
        # A client that closes as it reconnects can come twice, and Dask mixes the two streams up.
        deadline = time.monotonic() + HANG_UP_TIMEOUT
        while (older := self._scheduler.client_comms.get(client)) and time.monotonic() < deadline:
            older.abort()
            await asyncio.sleep(0.01)
        return await stock(comm, client=client, **message)

    def _heartbeat(self, comm: Comm, address: str, **message: Any) -> Any:
        ws = self._scheduler.workers.get(address)
        if wire.CALLER in comm.remote_info and ws is None:
            comm.abort()  # Dask's answer would close the worker.
            return Status.dont_reply
        if wire.CALLER not in comm.remote_info and ws:
            # Only its heartbeats give away the connection of a stock worker.
            self._stock_ids[comm] = ws.server_id
        if by_span := message.get("extensions", {}).get("spans"):
            # Some of these spans may be those of the last coordinator.
            known = self._scheduler.extensions["spans"].spans
            message["extensions"]["spans"] = {k: v for k, v in by_span.items() if k[1] in known}
        return self._stock_heartbeat(address=address, **message)

    def _log_event(self, worker: str, topic: Any, msg: Any, **rest: Any) -> None:
        if topic == "worker-get-client" and msg["client"].startswith(wire.WORKER_CLIENT):
            home = self._state.workers.get(worker)
            if home:
                self.add_client(msg["client"], home)
        self._stock_log_event(worker=worker, topic=topic, msg=msg, **rest)
