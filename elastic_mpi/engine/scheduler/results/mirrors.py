"""Puts a result in the memory of a worker in another section, and sees that it stays there."""

from __future__ import annotations

import contextlib
import random
from collections import deque
from collections.abc import Collection, Hashable, Iterable
from itertools import islice
from typing import NamedTuple

from distributed.comm import CommClosedError
from distributed.scheduler import TaskState, WorkerState

from elastic_mpi.core.results.cost import timeout_for
from elastic_mpi.core.results.ledger import Ledger, Save
from elastic_mpi.engine.scheduler.state.pool import PoolState
from elastic_mpi.engine.scheduler.state.records import TaskRecord, Withhold, WorkerRecord

PEER_FILL = 0.5  # A peer is filled to this part of its memory, which is below where it would spill.
AVOIDED_FOR = 60.0  # A route between two sections that was too slow is not used for so long.
PEERS_COMPARED = 32


class _Transfer(NamedTuple):
    save: Save[TaskRecord]
    peer: WorkerRecord
    route: tuple[Hashable, Hashable]
    nbytes: int
    deadline: float


class Mirrors:
    def __init__(self, state: PoolState, ledger: Ledger[TaskRecord]) -> None:
        self._state = state
        self._scheduler = state.scheduler
        self._ledger = ledger
        self._under_way: dict[TaskRecord, _Transfer] = {}
        self._asked: dict[TaskRecord, dict[WorkerRecord, Save[TaskRecord]]] = {}
        self._avoided_until: dict[tuple[Hashable, Hashable], float] = {}
        self._peers_of_domain: dict[Hashable, list[WorkerRecord]] = {}

    def start(self, save: Save[TaskRecord], source: WorkerRecord) -> None:
        task = save.key
        now = self._state.clock()
        self._end(task)
        peer = self._roomiest_peer(_domain_of(source), task.ts)
        if peer is None:
            self._ledger.failed(save, now)
            return
        nbytes = task.ts.get_nbytes()
        peer.incoming_bytes += nbytes
        route = _domain_of(source), _domain_of(peer)
        deadline = now + timeout_for(peer.incoming_bytes)
        self._under_way[task] = _Transfer(save, peer, route, nbytes, deadline)
        self._asked.setdefault(task, {})[peer] = save
        with contextlib.suppress(CommClosedError):  # It is leaving, and `tick` finds another.
            self._scheduler.request_acquire_replicas(peer.address, [task.key], stimulus_id="mirror")

    def on_holder_added(self, task: TaskRecord, worker: WorkerRecord) -> None:
        save = self._asked.get(task, {}).pop(worker, None)
        if save and not self._ledger.is_unchanged_since(save):
            self._scheduler.loop.add_callback(self._remove_stale, task, worker)
            return
        self.on_holders_changed(task)
        if save:  # It still stands if the peer now shares the fate of the other holders.
            self._ledger.try_another(save)

    def on_holders_changed(self, task: TaskRecord) -> None:
        if self._ledger.wants_a_copy(task):
            self._ledger.spread(task, self._is_spread(task.ts.who_has or ()))

    def is_needed(self, ts: TaskState, ws: WorkerState, dropped: Collection[WorkerState]) -> bool:
        """Return whether dropping this replica as well would leave a result in one section."""
        if not self._ledger.wants_a_copy(self._state.tasks[ts]):
            return False
        holders = ts.who_has or ()
        others = [other for other in holders if other is not ws and other not in dropped]
        return len(holders) <= 2 or not self._is_spread(others)

    def cancel(self, task: TaskRecord) -> None:
        """Stop peers from fetching a result. They would fail if told to compute it meanwhile."""
        asked = self._asked.pop(task, None)
        if asked is None:
            return
        self._end(task)
        for peer in asked:
            has_arrived = peer.ws in (task.ts.who_has or ())
            if not (has_arrived or peer.has_left or _is_input_on(task.ts, peer.ws)):
                self._state.free_keys(peer, [task.key], "no-mirror")

    def tick(self) -> None:
        now = self._state.clock()
        self._peers_of_domain.clear()
        self._avoided_until = {route: at for route, at in self._avoided_until.items() if at > now}
        for task, transfer in list(self._under_way.items()):
            if not self._ledger.stands(transfer.save):
                self._end(task)
            elif now > transfer.deadline or transfer.peer.ws not in self._scheduler.running:
                if now > transfer.deadline:
                    self._avoided_until[transfer.route] = now + AVOIDED_FOR
                self._end(task)
                self._ledger.try_another(transfer.save)

    def _is_spread(self, holders: Iterable[WorkerState]) -> bool:
        domains = set()
        one_stays = False
        for ws in holders:
            worker = self._state.workers[ws]
            domains.add(_domain_of(worker))
            one_stays = one_stays or not worker.is_leaving
            if one_stays and len(domains) > 1:
                return True
        return False

    def _roomiest_peer(self, domain: Hashable, ts: TaskState) -> WorkerRecord | None:
        if domain not in self._peers_of_domain:
            self._peers_of_domain[domain] = self._sample_peers(domain)
        for peer in sorted(self._peers_of_domain[domain], key=_bytes_on):
            is_able = peer.ws in self._scheduler.running and ts not in peer.ws.has_what
            if is_able and _fits(peer, ts.get_nbytes()):
                return peer
        return None

    def _sample_peers(self, domain: Hashable) -> list[WorkerRecord]:
        """Choose some workers outside a failure domain, from anywhere among all, for one tick."""

        def is_open(peer: WorkerRecord) -> bool:
            other = _domain_of(peer)
            return other != domain and (domain, other) not in self._avoided_until and _fits(peer, 0)

        everyone = deque(self._scheduler.running)
        everyone.rotate(random.randrange(len(everyone) + 1))
        peers = (self._state.workers[ws] for ws in everyone)
        return list(islice(filter(is_open, peers), PEERS_COMPARED))

    def _end(self, task: TaskRecord) -> None:
        if transfer := self._under_way.pop(task, None):
            transfer.peer.incoming_bytes -= transfer.nbytes

    def _remove_stale(self, task: TaskRecord, worker: WorkerRecord) -> None:
        ts = task.ts
        if _is_input_on(ts, worker.ws):
            self.on_holders_changed(task)
        elif ts in worker.ws.has_what and len(ts.who_has or ()) > 1:
            with contextlib.suppress(CommClosedError):  # It is leaving.
                self._scheduler.request_remove_replicas(
                    worker.address, [ts.key], stimulus_id="void"
                )


def _domain_of(worker: WorkerRecord) -> Hashable:
    """A worker that is replaced goes alone, so another of its section can take its results."""
    goes_alone = worker.is_leaving and Withhold.DRAINING not in worker.withheld
    return worker if goes_alone else worker.failure_domain


def _bytes_on(peer: WorkerRecord) -> int:
    return peer.ws.nbytes + peer.incoming_bytes


def _fits(peer: WorkerRecord, nbytes: int) -> bool:
    limit = peer.ws.memory_limit
    return not limit or _bytes_on(peer) + nbytes < PEER_FILL * limit


def _is_input_on(ts: TaskState, ws: WorkerState) -> bool:
    return any(dts.processing_on is ws for dts in ts.waiters or ())
