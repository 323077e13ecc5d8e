"""Keeps a worker, and the client that its tasks use, from waiting on a peer that has left."""

from __future__ import annotations

from weakref import WeakSet

from distributed import Worker
from distributed.core import ConnectionPool

from elastic_mpi.engine.comm.gone import DepartedPeers, hang_up, refuse_to_dial


class GonePeers:
    """Extends Dask's handler for the news that a worker has left."""

    def __init__(self, worker: Worker) -> None:
        self._worker = worker
        self._gone = DepartedPeers()
        self._stock_handler = worker.stream_handlers["remove-worker"]
        self._guarded: WeakSet[ConnectionPool] = WeakSet()

    def remove(self, worker: str, stimulus_id: str) -> None:
        self._gone.add(worker)
        for pool in self._pools():
            if pool not in self._guarded:
                self._guarded.add(pool)
                refuse_to_dial(pool, self._is_gone)
            hang_up(pool, worker)
        self._stock_handler(worker=worker, stimulus_id=stimulus_id)

    def _pools(self) -> list[ConnectionPool]:
        own = self._worker.rpc
        client = self._worker._client
        return [own, client.rpc] if client and client.loop is self._worker.loop else [own]

    async def _is_gone(self, address: str) -> bool:
        if address == self._worker.scheduler.addr:  # A successor may get the port of a dead worker.
            return False
        # Nobody tells a worker of arrivals, and a new peer may have the address of an old one.
        if address in self._gone and await self._worker.scheduler.ncores(workers=[address]):
            self._gone.discard(address)
        return address in self._gone
