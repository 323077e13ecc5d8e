"""Tells each client what it must remember of its graphs, and when it may forget them."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Collection, Iterable
from typing import Any, NamedTuple

from dask.typing import Key
from distributed import Scheduler
from distributed.scheduler import TaskState

from elastic_mpi.engine import wire
from elastic_mpi.engine.scheduler.clients.links import Links
from elastic_mpi.engine.scheduler.results.tracker import ResultTracker
from elastic_mpi.engine.scheduler.state.graph_ids import GraphIds

CHECKS_AT_ONCE = 10_000
_ENDED = ("memory", "erred", "forgotten")


class _Graph(NamedTuple):
    client: str
    graph_id: str
    unsettled: list[TaskState]


class GraphAcks:
    def __init__(
        self, scheduler: Scheduler, links: Links, graph_ids: GraphIds, results: ResultTracker
    ) -> None:
        self._scheduler, self._links, self._graph_ids = scheduler, links, graph_ids
        self._results = results
        self._graphs: deque[_Graph] = deque()
        self._unattended: dict[str, set[Key]] = defaultdict(set)  # by client

    def graph_came(
        self, client: str, graph_id: str, touched: list[TaskState], new: list[TaskState]
    ) -> None:
        self._graph_ids.give(new, graph_id)
        if len(touched) > len(new) and (
            aliases := {*map(self._graph_ids.of, touched)} - {graph_id, None}
        ):
            self._links.tell(
                client, {"op": wire.USES, "graph_id": graph_id, "aliases": list(aliases)}
            )

    def follow(self, client: str, graph_id: str, keys: Iterable[Key]) -> None:
        """Also a graph that has failed to load, and has no task."""
        tasks = list(filter(None, map(self._scheduler.tasks.get, keys)))
        self._graphs.append(_Graph(client, graph_id, tasks))

    def follow_unattended(self, client: str, keys: Collection[Key]) -> None:
        self._unattended[client].update(keys)

    def obtained(self, client: str, tasks: Iterable[TaskState]) -> None:
        if keys := [ts.key for ts in tasks if ts.state not in ("memory", "released")]:
            self._links.tell(client, {"op": wire.OBTAINED, "keys": keys})

    def tick(self, replaying: Collection[str]) -> None:
        news: dict[str, dict[str, Any]] = defaultdict(lambda: {"graph_ids": [], "unattended": []})
        is_settled, checks = self._results.is_settled, 0
        for _ in range(len(self._graphs)):
            client, graph_id, unsettled = graph = self._graphs.popleft()
            while unsettled and client not in replaying and is_settled(unsettled[-1]):
                unsettled.pop()
            if not unsettled:
                news[client]["graph_ids"].append(graph_id)
            elif client in self._links.by_client:
                self._graphs.append(graph)
                if (checks := checks + 1) == CHECKS_AT_ONCE:
                    break
        tasks = self._scheduler.tasks
        for client, keys in list(self._unattended.items()):
            if ended := [key for key in keys if key not in tasks or tasks[key].state in _ENDED]:
                news[client]["unattended"] = ended
                keys.difference_update(ended)
            if not keys or client not in self._links.by_client:
                del self._unattended[client]
        for client, settled in news.items():
            self._links.tell(client, {"op": wire.SETTLED, **settled})
