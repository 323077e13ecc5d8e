"""Hears from workers that cannot fetch results from others."""

from __future__ import annotations

import time
from collections.abc import Iterator
from typing import Any

from distributed import Scheduler
from distributed.diagnostics.plugin import SchedulerPlugin
from distributed.scheduler import WorkerState, heartbeat_interval

from elastic_mpi.core.progress.stalls import Stall
from elastic_mpi.engine import wire
from elastic_mpi.engine.scheduler.state.workers import Roster

HEARTBEATS_MISSED = 6


class Reachability(SchedulerPlugin):
    name = "elastic-mpi-reach"

    def __init__(self, scheduler: Scheduler, roster: Roster) -> None:
        self._scheduler, self._roster = scheduler, roster
        self._failed: dict[tuple[str, str], None] = {}  # from one address to another

    def log_event(self, topic: str, msg: Any) -> None:
        if topic == wire.REACH and msg["reached"]:
            self._failed.pop((msg["worker"], msg["peer"]), None)
        elif topic == wire.REACH:
            self._failed[msg["worker"], msg["peer"]] = None

    def stalls(self) -> Iterator[Stall]:
        workers = self._scheduler.workers
        self._failed = {pair: None for pair in self._failed if workers.keys() >= set(pair)}
        pairs = [(workers[one], workers[other]) for one, other in self._failed]
        if cut := [(ws, peer) for ws, peer in pairs if self._answers(peer)]:
            (ws, peer), name_of = cut[0], self._roster.name_of
            others = f", and so it is with {len(cut) - 1:,} more pairs" if cut[1:] else ""
            yield Stall(
                "reach",
                f"Workers cannot reach each other: {name_of(ws)} cannot fetch results from "
                f"{name_of(peer)}, at {peer.address}{others}. Give all jobs the same --interface, "
                "and check firewalls and --worker-port.",
            )

    def _answers(self, ws: WorkerState) -> bool:
        """One whose task holds the GIL answers nobody, and that is no fault of the network."""
        patience = HEARTBEATS_MISSED * heartbeat_interval(len(self._scheduler.workers))
        return bool(time.time() - ws.last_seen < patience)
