"""Rebuilds the tasks of a client that has come from the last coordinator.

They are *parked*: nothing is done about them until the workers have said what they hold. A key that
no graph defines gets a *placeholder*, a task that has no way to be computed, like scattered data.
"""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, cast

from dask.typing import Key
from distributed import Scheduler
from distributed.comm import Comm
from distributed.scheduler import TaskState

from elastic_mpi.core.failover.submissions import ANY_GRAPH
from elastic_mpi.engine import wire
from elastic_mpi.engine.carried import loading
from elastic_mpi.engine.scheduler.clients import large_maps
from elastic_mpi.engine.scheduler.clients.children import Children
from elastic_mpi.engine.scheduler.clients.coordination import Coordination
from elastic_mpi.engine.scheduler.clients.links import Links
from elastic_mpi.engine.scheduler.clients.snapshots import Snapshots
from elastic_mpi.engine.scheduler.failover.graph_acks import GraphAcks
from elastic_mpi.engine.scheduler.resume.index import CopyIndex
from elastic_mpi.engine.scheduler.state.graph_ids import GraphIds

_ANY = frozenset({ANY_GRAPH})
# A settled graph serves only if a copy is lost later, so the pool waits for no more than about a
# second's worth of them.
SPARE_TASKS, TASKS_A_GRAPH = 5000, 4


@dataclass
class ClientReplay:
    """One client's."""

    aliases: Mapping[str, Sequence[str]]
    tasks: set[TaskState] = field(default_factory=set)
    shared: set[Key] = field(default_factory=set)  # which another client has submitted meanwhile
    places: dict[str, int] = field(default_factory=dict)  # of confirmed graphs, counting to zero
    is_complete: bool = False
    finished: Collection[Key] = ()
    errors: Sequence[tuple[Key, dict[str, Any]]] = ()
    # These two are of the tasks that it had when the first part was taken, so that the parts end.
    _unseen: list[Key] | None = None
    unfinished: set[Key] = field(default_factory=set)  # and in no part so far

    def marks_for(self, graph_id: str) -> frozenset[str]:
        return frozenset({graph_id, *self.aliases.get(graph_id, ())})

    def take_part(
        self, size: int, tasks: Mapping[Key, TaskState], failed: set[Key]
    ) -> ClientReplay:
        """Of tasks on which no other has a bearing, and the unfinished first."""
        if self._unseen is None:
            keys = [ts.key for ts in self.tasks]
            self.unfinished = set(keys).difference(self.finished)
            self._unseen = sorted(keys, key=self.unfinished.__contains__)
        part = ClientReplay(self.aliases)
        while self._unseen and len(part.tasks) < size:
            ts = tasks.get(self._unseen.pop())
            if ts is None or ts.dependencies or ts.dependents or ts.actor or ts.key in failed:
                continue
            if ts in self.tasks:
                self.tasks.remove(ts)
                self.unfinished.discard(ts.key)
                part.tasks.add(ts)
        return part


class Replays:
    def __init__(
        self,
        scheduler: Scheduler,
        links: Links,
        graph_ids: GraphIds,
        heritage: CopyIndex,
        settling: GraphAcks,
        coordination: Coordination,
        children: Children,
        snapshots: Snapshots,
    ) -> None:
        self._scheduler, self._links, self._graph_ids = scheduler, links, graph_ids
        self._children, self._snapshots = children, snapshots
        self._heritage, self._settling, self._coordination = heritage, settling, coordination
        self.returns: dict[str, ClientReplay] = {}  # by client, until it has caught up
        self.parked: set[TaskState] = set()
        self.placeholders: set[TaskState] = set()
        self._filled: list[TaskState] = []
        scheduler.stream_handlers.update(
            {
                "update-graph": self._load,
                wire.FIRE: self._fire,
                wire.REPLAY: self._begin,
                wire.REPLAYED: self._end,
            }
        )

    def unpark(self, clients: Collection[str]) -> dict[str, ClientReplay]:
        """Their tasks, or the next part of very many. They stay in `returns` until the last."""
        returns = self._next_part(clients) or {each: self.returns.pop(each) for each in clients}
        for back in returns.values():
            self.parked -= back.tasks
        return returns

    def _next_part(self, clients: Collection[str]) -> dict[str, ClientReplay]:
        returns, room = [self.returns[client] for client in clients], large_maps.TASKS_AT_ONCE
        if sum(len(back.tasks) for back in returns) <= room:
            return {}
        failed, parts = {key for back in returns for key, _ in back.errors}, {}
        for client, back in zip(clients, returns, strict=True):
            if (part := back.take_part(room, self._scheduler.tasks, failed)).tasks:
                parts[client], room = part, room - len(part.tasks)
        return parts

    def forget(self, ts: TaskState) -> None:
        for back in self.returns.values():  # a later task with its key would be equal to it
            back.tasks.discard(ts)
        self.parked.discard(ts)
        self.placeholders.discard(ts)

    # While Dask loads a graph

    def complete(self, graph: dict[Key, Any], keys: set[Key]) -> None:
        """Cut it down to these keys, and give it placeholders for the inputs that it lacks."""
        client, graph_id = loading.get()
        if (back := self.returns.get(client)) is None and not self.placeholders:
            return
        needed, stack = set(keys), list(keys)
        while stack:
            if task := graph.get(stack.pop()):
                stack += (inputs := task.dependencies - needed)
                needed |= inputs
        if back:
            for key in graph.keys() - needed:
                del graph[key]
            is_confirmed = (
                graph_id in back.places
            )  # else the client has just held a future for each
            self._stand_in_for(needed - graph.keys(), back, None if is_confirmed else _ANY)
        tasks = map(self._scheduler.tasks.get, needed.intersection(graph))
        self._filled = [ts for ts in tasks if ts in self.placeholders and ts.state == "released"]
        self.placeholders.difference_update(self._filled)
        for ts in self._filled:
            ts.priority = None

    def were_made(self, touched: list[TaskState], new: list[TaskState]) -> None:
        """It adds the placeholders that were filled to `new`, for Dask to annotate."""
        client, graph_id = loading.get()
        new += self._filled
        self._filled = []
        if back := self.returns.get(client):
            self._park(new, back)
            self._claim(touched, back, graph_id)
        if client in self._links.by_client:
            self._settling.graph_came(client, graph_id, touched, new)

    # A client's stream

    async def _load(self, client: str, keys: Collection[Key], **graph: Any) -> None:
        loading.set((client, graph.get("stimulus_id", "")))  # each client's stream has a context
        is_plain = not (client in self.returns or self.placeholders)
        async with large_maps.in_parts(self._scheduler) if is_plain else contextlib.nullcontext():
            self._snapshots.graph_comes(graph.pop(wire.CODE, None))
            await self._scheduler.update_graph(client=client, keys=keys, **graph)  # type: ignore[arg-type]
        if client in self._links.by_client:
            self._settling.follow(client, graph["stimulus_id"], keys)

    def _fire(self, client: str, keys: Collection[Key]) -> None:
        tasks = self._scheduler.tasks
        self._scheduler.client_desires_keys([key for key in keys if key in tasks], wire.UNATTENDED)
        self._settling.follow_unattended(client, keys)

    async def _begin(
        self,
        client: str,
        graphs: Sequence[dict[str, Any]],
        settled: Collection[str],
        aliases: Mapping[str, Sequence[str]],
        held: Mapping[str, Sequence[Key]],
        unattended: Collection[Key],
        locks: wire.HeldLocks,
    ) -> None:
        scheduler, back = self._scheduler, self.returns.setdefault(client, ClientReplay(aliases))
        self._coordination.reclaim(cast(Comm, self._links.by_client[client]), locks)
        for graph_id, keys in held.items():
            self._stand_in_for(keys, back, None)
            self._claim([scheduler.tasks[key] for key in keys], back, graph_id)
            scheduler.client_desires_keys(keys, client)
        wanted = {key for keys in held.values() for key in keys}
        self._children.after_graph(client, None, wanted)  # it may have forgotten their graphs
        unfinished, extra, spare, room = set(unattended), set[Key](), set(settled), SPARE_TASKS
        # The newest first, so that of an older one only what is still used comes back.
        for place, graph in enumerate(reversed(graphs), 1):
            back.places[graph_id := graph["stimulus_id"]] = -place
            keys = self._needed_of(graph, back.marks_for(graph_id), unfinished)
            if graph_id in spare and (room := room - len(keys) - TASKS_A_GRAPH) < 0:
                keys = [key for key in keys if not self._is_on_disk(key)]
            extra.update(key for key in keys if key not in wanted)
            await self._load_part(client, graph, set(keys))
        for ts in back.tasks:
            if ts.priority and (own := self._graph_ids.of(ts)) in back.places:
                ts.priority = ts.priority[0], back.places[own], *ts.priority[2:]
        self._fire(client, unattended)
        scheduler.client_releases_keys(extra, client)

    def _end(
        self,
        client: str,
        finished: Collection[Key],
        cancelled: Collection[Key],
        errors: Sequence[tuple[Key, dict[str, Any]]],
    ) -> None:
        back = self.returns[client]
        back.is_complete, back.finished, back.errors = True, finished, errors
        self._scheduler.client_releases_keys(cancelled, client)

    def _is_on_disk(self, key: Key) -> bool:
        ts = self._scheduler.tasks.get(key)
        return ts is not None and self._heritage.has(ts, "result")

    def _needed_of(
        self, graph: dict[str, Any], graph_ids: frozenset[str], unattended: set[Key]
    ) -> list[Key]:
        tasks, needed = self._scheduler.tasks, []
        for key in graph["keys"]:
            ts = tasks.get(key)
            if key in unattended or (ts and self._graph_ids.may_come_from(ts, graph_ids)):
                unattended.discard(key)
                needed.append(key)
        return needed

    async def _load_part(self, client: str, graph: dict[str, Any], keys: set[Key]) -> None:
        if not keys:
            return self._settling.follow(client, graph["stimulus_id"], ())
        rest = {name: value for name, value in graph.items() if name not in ("op", "keys")}
        if isinstance(rest["actors"], list | tuple):
            rest["actors"] = [key for key in rest["actors"] if key in keys]
        await self._load(client, keys, **rest)

    def _stand_in_for(
        self, keys: Iterable[Key], back: ClientReplay, graph_ids: frozenset[str] | None
    ) -> None:
        scheduler = self._scheduler
        new = [scheduler.new_task(k, None, "released") for k in keys if k not in scheduler.tasks]
        for ts in new:  # it may be a parent, whose priority Dask needs to load its children
            ts.priority = 0, 0, 0
        self.placeholders.update(new)
        self._park(new, back)
        if graph_ids:
            self._graph_ids.may_have_had(new, graph_ids)

    def _claim(self, tasks: list[TaskState], back: ClientReplay, graph_id: str) -> None:
        self._graph_ids.may_have_had(tasks, back.marks_for(graph_id))
        back.shared.update(ts.key for ts in tasks if ts not in self.parked)

    def _park(self, tasks: Collection[TaskState], back: ClientReplay) -> None:
        back.tasks.update(tasks)
        self.parked.update(tasks)
