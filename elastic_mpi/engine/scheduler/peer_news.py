"""Tells workers which of their peers have left: many in one message, and the idle ones last."""

from __future__ import annotations

import contextlib
import functools
import inspect
import sys
import time
from collections.abc import Iterator
from types import CodeType

from distributed import Scheduler
from distributed.comm import CommClosedError
from distributed.scheduler import SortedDict, WorkerState

from elastic_mpi.engine import wire
from elastic_mpi.engine.compat.probe import works
from elastic_mpi.engine.compat.uses import Patch
from elastic_mpi.engine.scheduler.roster import Roster

TOLD_PER_TICK = 100


class _Workers(SortedDict):  # type: ignore[misc]
    """Dask's table of workers, which seems empty to the loops in Dask's `remove_worker`.

    There are two: one tells each worker, and one forgets the bandwidth to each. For half of 5,600
    workers they would take 24 million steps, and no hook lies between them and the rest.
    """

    def __iter__(self) -> Iterator[str]:
        is_for_a_removal = sys._getframe(1).f_code is _removal()
        return iter(()) if is_for_a_removal else super().__iter__()


@functools.cache
def _removal() -> CodeType:
    code: CodeType = inspect.unwrap(Scheduler.remove_worker).__code__
    return code


class PeerNews:
    def __init__(self, scheduler: Scheduler, roster: Roster) -> None:
        self._scheduler, self._roster = scheduler, roster
        self._enabled = works(Patch.BATCHED_DEPARTURES)
        self._recent: list[str] = []
        self._round: list[str] = []  # what those in `_untold` have yet to hear
        self._untold: list[WorkerState] = []
        self._told_waiting = 0
        if self._enabled:
            scheduler.workers.__class__ = _Workers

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
        for ws in self._untold[-TOLD_PER_TICK:]:
            self._tell(ws, self._round)
        del self._untold[-TOLD_PER_TICK:]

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
