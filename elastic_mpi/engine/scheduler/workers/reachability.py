"""Hears from workers that cannot fetch results from others."""

from __future__ import annotations

import time
from collections.abc import Iterator
from typing import Any

from distributed.diagnostics.plugin import SchedulerPlugin
from distributed.scheduler import heartbeat_interval

from elastic_mpi.core.progress.stalls import Stall
from elastic_mpi.engine import wire
from elastic_mpi.engine.scheduler.state.pool import PoolState
from elastic_mpi.engine.scheduler.state.records import WorkerRecord

HEARTBEATS_MISSED = 6


class Reachability(SchedulerPlugin):
    name = "elastic-mpi-reach"

    def __init__(self, state: PoolState) -> None:
        self._state = state
        self._failed: dict[tuple[WorkerRecord, WorkerRecord], None] = {}

    def log_event(self, topic: str, msg: Any) -> None:
        if topic != wire.REACH:
            return
        worker = self._state.workers.get(msg["worker"])
        peer = self._state.workers.get(msg["peer"])
        if worker and peer and msg["reached"]:
            self._failed.pop((worker, peer), None)
        elif worker and peer:
            self._failed[worker, peer] = None

    def stalls(self) -> Iterator[Stall]:
        self._failed = {pair: None for pair in self._failed if not any(w.has_left for w in pair)}
        if cut := [(worker, peer) for worker, peer in self._failed if self._is_answering(peer)]:
            worker, peer = cut[0]
            others = f", and so it is with {len(cut) - 1:,} more pairs" if cut[1:] else ""
            yield Stall(
                "reach",
                f"Workers cannot reach each other: {worker.title} cannot fetch results from "
                f"{peer.title}, at {peer.address}{others}. Give all jobs the same --interface, "
                "and check firewalls and --worker-port.",
            )

    def _is_answering(self, worker: WorkerRecord) -> bool:
        # A worker whose task holds the GIL answers nobody, and that is no fault of the network.
        timeout = HEARTBEATS_MISSED * heartbeat_interval(len(self._state.scheduler.workers))
        return bool(time.time() - worker.ws.last_seen < timeout)
