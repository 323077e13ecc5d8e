"""Tells workers which of their peers have left: many in one message, and the idle ones last.

Dask would send each worker a message for each departure, which is millions if half a large pool
is preempted.
"""

from __future__ import annotations

import contextlib
import time

from distributed.comm import CommClosedError

from elastic_mpi.engine import wire
from elastic_mpi.engine.compat.probe import works
from elastic_mpi.engine.compat.uses import Patch
from elastic_mpi.engine.scheduler.state.pool import PoolState
from elastic_mpi.engine.scheduler.state.records import WorkerRecord

TOLD_PER_TICK = 100
ADDRESSES_PER_TICK = 10_000
STOCK_OP = "remove-worker"


class PeerNews:
    def __init__(self, state: PoolState) -> None:
        self._state = state
        self._scheduler = state.scheduler
        self.is_enabled = works(Patch.BATCHED_DEPARTURES)
        self._recent: list[str] = []
        self._told_urgently = 0  # Workers that fetch results have heard of so many of the recent.
        self._round: list[str] = []
        self._untold: list[WorkerRecord] = []  # These have yet to hear of the round.
        if self.is_enabled:
            state.events.worker_leaving.subscribe(self._on_worker_leaving)

    def tick(self) -> None:
        if urgent := self._recent[self._told_urgently :]:
            self._told_urgently = len(self._recent)
            for worker in self._state.workers:
                if worker.ws.needs_what:  # It may be waiting for one of them.
                    self._tell(worker, urgent)
        if self._recent and not self._untold:
            self._round = self._recent
            self._recent = []
            self._told_urgently = 0
            self._untold = list(self._state.workers)
        count = max(1, min(TOLD_PER_TICK, ADDRESSES_PER_TICK // max(1, len(self._round))))
        for worker in self._untold[-count:]:
            self._tell(worker, self._round)
        del self._untold[-count:]

    def _on_worker_leaving(self, worker: WorkerRecord, _was_expected: bool) -> None:
        self._recent.append(worker.address)

    def _tell(self, worker: WorkerRecord, addresses: list[str]) -> None:
        gone = [address for address in addresses if address not in self._scheduler.workers]
        if not gone or worker.has_left:
            return
        stimulus_id = f"departures-{time.time()}"
        if worker.supervisor:
            messages = [wire.peers_left(gone, stimulus_id)]
        else:
            messages = [{"op": STOCK_OP, "worker": a, "stimulus_id": stimulus_id} for a in gone]
        with contextlib.suppress(CommClosedError):  # It is leaving too.
            self._scheduler.stream_comms[worker.address].send(*messages)
