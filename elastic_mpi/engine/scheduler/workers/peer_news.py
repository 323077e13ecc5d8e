"""Tells workers which of their peers have left: many in one message, and the idle ones last."""

from __future__ import annotations

import contextlib
import time

from distributed import Scheduler
from distributed.comm import CommClosedError
from distributed.scheduler import WorkerState

from elastic_mpi.engine import wire
from elastic_mpi.engine.compat.probe import works
from elastic_mpi.engine.compat.uses import Patch
from elastic_mpi.engine.scheduler.state.workers import Roster

TOLD_PER_TICK, ADDRESSES_PER_TICK = 100, 10_000


class PeerNews:
    def __init__(self, scheduler: Scheduler, roster: Roster) -> None:
        self._scheduler, self._roster = scheduler, roster
        self._enabled = works(Patch.BATCHED_DEPARTURES)
        self._recent: list[str] = []
        self._round: list[str] = []  # what those in `_untold` have yet to hear
        self._untold: list[WorkerState] = []
        self._told_waiting = 0

    def add(self, address: str) -> None:
        if self._enabled:
            self._recent.append(address)

    def tick(self) -> None:
        workers = self._scheduler.workers
        if urgent := self._recent[self._told_waiting :]:
            self._told_waiting = len(self._recent)
            for ws in workers.values():
                if ws.needs_what:  # it may be waiting for one of them
                    self._tell(ws, urgent)
        if self._recent and not self._untold:
            self._round, self._recent, self._told_waiting = self._recent, [], 0
            self._untold = list(workers.values())
            self._forget_bandwidths()
        count = max(1, min(TOLD_PER_TICK, ADDRESSES_PER_TICK // max(1, len(self._round))))
        for ws in self._untold[-count:]:
            self._tell(ws, self._round)
        del self._untold[-count:]

    def _forget_bandwidths(self) -> None:
        known, workers = self._scheduler.bandwidth_workers, self._scheduler.workers
        for pair in [pair for pair in known if not all(map(workers.__contains__, pair))]:
            del known[pair]

    def _tell(self, ws: WorkerState, addresses: list[str]) -> None:
        scheduler, stimulus_id = self._scheduler, f"departures-{time.time()}"
        gone = [address for address in addresses if address not in scheduler.workers]
        if not gone or scheduler.workers.get(ws.address) is not ws:
            return
        if ws in self._roster.supervised:
            messages = [wire.peers_left(gone, stimulus_id)]
        else:
            messages = [
                {"op": "remove-worker", "worker": address, "stimulus_id": stimulus_id}
                for address in gone
            ]
        with contextlib.suppress(CommClosedError):  # it is leaving too
            scheduler.stream_comms[ws.address].send(*messages)
