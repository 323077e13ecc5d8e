"""Puts a result in the memory of a worker in another section, and sees that it stays there."""

from __future__ import annotations

import contextlib
import itertools
import random
from collections import Counter, deque
from collections.abc import Callable, Collection, Hashable
from typing import NamedTuple

from distributed import Scheduler
from distributed.comm import CommClosedError
from distributed.scheduler import TaskState, WorkerState

from elastic_mpi.core.results.cost import timeout_for
from elastic_mpi.core.results.ledger import Ledger, Save
from elastic_mpi.engine.scheduler.state.holders import Holders

PEER_FILL = 0.5  # of its memory: below where it would spill
SHUNNED_FOR = 60.0
PEERS_COMPARED = 32


class _Mirror(NamedTuple):
    save: Save[TaskState]
    peer: WorkerState
    route: tuple[Hashable, Hashable]  # from one section to another
    nbytes: int
    deadline: float


class Mirrors:
    def __init__(
        self,
        scheduler: Scheduler,
        ledger: Ledger[TaskState],
        holders: Holders,
        clock: Callable[[], float],
    ) -> None:
        self._scheduler, self._ledger = scheduler, ledger
        self._holders, self._clock = holders, clock
        self._under_way: dict[TaskState, _Mirror] = {}
        self._asked: dict[TaskState, dict[WorkerState, Save[TaskState]]] = {}
        self._incoming: Counter[WorkerState] = Counter()
        self._shunned: dict[tuple[Hashable, Hashable], float] = {}  # routes, and until when
        self._peers: dict[Hashable, list[WorkerState]] = {}  # by the section to leave

    def start(self, save: Save[TaskState], source: WorkerState) -> None:
        ts, group_of, now = save.key, self._group_of, self._clock()
        self._end(ts)
        if (peer := self._roomiest(group_of(source), ts)) is None:
            return self._ledger.failed(save, now)
        self._incoming[peer] += (nbytes := ts.get_nbytes())
        route, deadline = (
            (group_of(source), group_of(peer)),
            now + timeout_for(self._incoming[peer]),
        )
        self._under_way[ts] = _Mirror(save, peer, route, nbytes, deadline)
        self._asked.setdefault(ts, {})[peer] = save
        with contextlib.suppress(CommClosedError):  # it is leaving, and `tick` finds another
            self._scheduler.request_acquire_replicas(peer.address, [ts.key], stimulus_id="mirror")

    def gained_holder(self, ts: TaskState, ws: WorkerState) -> None:
        save = self._asked.get(ts, {}).pop(ws, None)
        if save and not self._ledger.is_unchanged_since(save):
            self._scheduler.loop.add_callback(self._remove, ts, ws)
        else:
            self.holders_changed(ts)

    def holders_changed(self, ts: TaskState) -> None:
        if self._ledger.wants_a_copy(ts):
            self._ledger.spread(ts, self._is_spread(ts.who_has or ()))

    def needs(self, ts: TaskState, ws: WorkerState, dropped: Collection[WorkerState]) -> bool:
        """Whether dropping this replica as well would leave a result in one section."""
        if not self._ledger.wants_a_copy(ts):
            return False
        holders = ts.who_has or ()
        others = (other for other in holders if other is not ws and other not in dropped)
        return len(holders) <= 2 or not self._is_spread(list(others))

    def forget(self, ts: TaskState) -> None:
        """A peer would go on trying to fetch it, and fail if told to compute it meanwhile."""
        if (asked := self._asked.pop(ts, None)) is None:
            return
        self._end(ts)
        for peer in asked.keys() - (ts.who_has or ()):
            if peer.address in self._scheduler.stream_comms and not _is_input_on(ts, peer):
                order = {"op": "free-keys", "keys": [ts.key], "stimulus_id": "no-mirror"}
                self._scheduler.worker_send(peer.address, order)

    def tick(self, now: float) -> None:
        self._peers.clear()
        self._shunned = {route: until for route, until in self._shunned.items() if until > now}
        for ts, mirror in list(self._under_way.items()):
            if not self._ledger.stands(mirror.save):
                self._end(ts)
            elif now > mirror.deadline or mirror.peer not in self._scheduler.running:
                if now > mirror.deadline:
                    self._shunned[mirror.route] = now + SHUNNED_FOR
                self._end(ts)
                self._ledger.try_another(mirror.save)

    def _group_of(self, ws: WorkerState) -> Hashable:
        """A worker that is replaced goes alone, so one of its own section can take its results."""
        is_alone = ws in self._holders.held and ws not in self._holders.draining
        return ws if is_alone else self._holders.group_of(ws)

    def _is_spread(self, workers: Collection[WorkerState]) -> bool:
        groups, stays = set(), False
        for ws in workers:
            groups.add(self._group_of(ws))
            stays = stays or not self._holders.is_leaving(ws)
            if stays and len(groups) > 1:
                return True
        return False

    def _roomiest(self, group: Hashable, ts: TaskState) -> WorkerState | None:
        def held(peer: WorkerState) -> int:
            return peer.nbytes + self._incoming[peer]

        def is_open(peer: WorkerState) -> bool:
            other = self._group_of(peer)
            return other != group and (group, other) not in self._shunned

        def fits(peer: WorkerState, nbytes: int) -> bool:
            return not peer.memory_limit or held(peer) + nbytes < PEER_FILL * peer.memory_limit

        running, nbytes = self._scheduler.running, ts.get_nbytes()
        if group not in self._peers:  # chosen once for each tick, from anywhere among all
            everyone = deque(running)
            everyone.rotate(random.randrange(len(everyone) + 1))
            with_room = (peer for peer in everyone if is_open(peer) and fits(peer, 0))
            self._peers[group] = list(itertools.islice(with_room, PEERS_COMPARED))
        peers = (p for p in sorted(self._peers[group], key=held) if p in running)
        return next((p for p in peers if ts not in p.has_what and fits(p, nbytes)), None)

    def _end(self, ts: TaskState) -> None:
        if mirror := self._under_way.pop(ts, None):
            self._incoming[mirror.peer] -= mirror.nbytes
            if self._incoming[mirror.peer] <= 0:
                del self._incoming[mirror.peer]

    def _remove(self, ts: TaskState, ws: WorkerState) -> None:
        if _is_input_on(ts, ws):
            self.holders_changed(ts)
        elif ts in ws.has_what and len(ts.who_has or ()) > 1:
            with contextlib.suppress(CommClosedError):  # it is leaving
                self._scheduler.request_remove_replicas(ws.address, [ts.key], stimulus_id="void")


def _is_input_on(ts: TaskState, ws: WorkerState) -> bool:
    return any(dts.processing_on is ws for dts in ts.waiters or ())
