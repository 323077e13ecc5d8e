"""Tells each client what it must remember of its graphs, and when it may forget them."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Collection, Iterable
from typing import NamedTuple

from dask.typing import Key

from elastic_mpi.engine import wire
from elastic_mpi.engine.scheduler.clients.links import Links
from elastic_mpi.engine.scheduler.results.tracker import ResultTracker
from elastic_mpi.engine.scheduler.state.pool import PoolState
from elastic_mpi.engine.scheduler.state.records import TaskRecord

CHECKS_AT_ONCE = 10_000
_ENDED = ("memory", "erred", "forgotten")


class _OpenGraph(NamedTuple):
    client: str
    graph_id: str
    unsettled: list[TaskRecord]


class GraphAcks:
    def __init__(self, state: PoolState, links: Links, tracker: ResultTracker) -> None:
        self._state = state
        self._links = links
        self._tracker = tracker
        self._graphs: deque[_OpenGraph] = deque()
        self._unattended: dict[str, set[Key]] = defaultdict(set)  # This is by client.

    def on_graph(
        self, client: str, graph_id: str, touched: list[TaskRecord], new: list[TaskRecord]
    ) -> None:
        """Give new tasks their graph's id, and tell the client which other graphs it builds on."""
        self._state.tasks.set_graph_id(new, graph_id)
        if len(touched) > len(new):
            aliases = list({task.graph_id for task in touched} - {graph_id, None})
            if aliases:
                self._links.tell(
                    client, {"op": wire.USES, "graph_id": graph_id, "aliases": aliases}
                )

    def follow(self, client: str, graph_id: str, keys: Iterable[Key]) -> None:
        """Follow a graph until it is settled. One that has failed to load has no task."""
        self._graphs.append(_OpenGraph(client, graph_id, self._state.tasks.find(keys)))

    def follow_unattended(self, client: str, keys: Collection[Key]) -> None:
        self._unattended[client].update(keys)

    def on_obtained(self, client: str, tasks: Iterable[TaskRecord]) -> None:
        """Tell a client of the unfinished futures that it has from another, and cannot replay."""
        if keys := [task.key for task in tasks if task.ts.state not in ("memory", "released")]:
            self._links.tell(client, {"op": wire.OBTAINED, "keys": keys})

    def tick(self, replaying: Collection[str]) -> None:
        settled = self._take_settled(replaying)
        ended = self._take_ended()
        for client in settled.keys() | ended.keys():
            news = {"graph_ids": settled.get(client, []), "unattended": ended.get(client, [])}
            self._links.tell(client, {"op": wire.SETTLED, **news})

    def _take_settled(self, replaying: Collection[str]) -> dict[str, list[str]]:
        settled = defaultdict(list)
        checks = 0
        for _ in range(len(self._graphs)):
            graph = self._graphs.popleft()
            unsettled = graph.unsettled
            while unsettled and graph.client not in replaying:
                if not self._tracker.is_settled(unsettled[-1]):
                    break
                unsettled.pop()
            if not unsettled:
                settled[graph.client].append(graph.graph_id)
            elif graph.client in self._links.by_client:
                self._graphs.append(graph)
                checks += 1
                if checks == CHECKS_AT_ONCE:
                    break
        return settled

    def _take_ended(self) -> dict[str, list[Key]]:
        tasks = self._state.scheduler.tasks
        by_client = {}
        for client, keys in list(self._unattended.items()):
            if ended := [key for key in keys if key not in tasks or tasks[key].state in _ENDED]:
                by_client[client] = ended
                keys.difference_update(ended)
            if not keys or client not in self._links.by_client:
                del self._unattended[client]
        return by_client
