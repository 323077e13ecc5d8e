"""Loads clients' graphs, and rebuilds the tasks of a client that had the last coordinator.

Replayed tasks are held until the workers have said what they have of them. A key that no graph
defines gets a *placeholder*, which is a task that has no way to be computed, like scattered data.
"""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import Any, cast

from dask.typing import Key
from distributed.comm import Comm
from distributed.scheduler import TaskState

from elastic_mpi.core.failover.submissions import ANY_GRAPH
from elastic_mpi.engine import wire
from elastic_mpi.engine.carried import loading
from elastic_mpi.engine.scheduler.clients import Clients, large_maps
from elastic_mpi.engine.scheduler.failover.graph_acks import GraphAcks
from elastic_mpi.engine.scheduler.resume.index import CopyIndex
from elastic_mpi.engine.scheduler.state.pool import PoolState
from elastic_mpi.engine.scheduler.state.records import Hold, TaskRecord

_ANY = frozenset({ANY_GRAPH})
# A settled graph serves only if a copy is lost later, so the pool waits for no more than about a
# second's worth of them. Loading a graph takes as long as loading a few tasks.
SPARE_TASKS = 5000
TASKS_A_GRAPH = 4


@dataclass
class ClientReplay:
    """The replay state of one reconnecting client."""

    aliases: Mapping[str, Sequence[str]]
    tasks: set[TaskRecord] = field(default_factory=set)
    shared: set[Key] = field(default_factory=set)  # Another client has submitted these meanwhile.
    order: dict[str, int] = field(default_factory=dict)  # It counts confirmed graphs up to zero.
    is_complete: bool = False
    finished: Collection[Key] = ()
    errors: Sequence[tuple[Key, dict[str, Any]]] = ()
    # These two are fixed when the first part is taken, so that the parts come to an end.
    _unseen: list[TaskRecord] | None = None
    unfinished: set[Key] = field(default_factory=set)

    def graph_ids_for(self, graph_id: str) -> frozenset[str]:
        return frozenset({graph_id, *self.aliases.get(graph_id, ())})

    def take_part(self, size: int, failed: set[Key]) -> ClientReplay:
        """Split off some tasks on which no other has a bearing, the unfinished ones first."""
        if self._unseen is None:
            self.unfinished = {task.key for task in self.tasks}.difference(self.finished)
            self._unseen = sorted(self.tasks, key=lambda task: task.key in self.unfinished)
        part = ClientReplay(self.aliases)
        while self._unseen and len(part.tasks) < size:
            task = self._unseen.pop()
            ts = task.ts
            stands_alone = not (ts.dependencies or ts.dependents or ts.actor or ts.key in failed)
            if stands_alone and task in self.tasks:
                self.tasks.remove(task)
                self.unfinished.discard(task.key)
                part.tasks.add(task)
        return part


class Replays:
    def __init__(
        self, state: PoolState, index: CopyIndex, clients: Clients, graph_acks: GraphAcks
    ) -> None:
        self._scheduler = state.scheduler
        self._tasks = state.tasks
        self._index = index
        self._clients = clients
        self._graph_acks = graph_acks
        self.by_client: dict[str, ClientReplay] = {}  # A client is here until it has caught up.
        self._placeholders: set[TaskRecord] = set()
        self._just_defined: list[TaskState] = []
        state.events.task_forgotten.subscribe(self._on_task_forgotten)
        state.scheduler.stream_handlers.update(
            {
                "update-graph": self._load,
                wire.FIRE: self._fire_and_forget,
                wire.REPLAY: self._begin,
                wire.REPLAYED: self._end,
            }
        )

    def is_placeholder(self, task: TaskRecord) -> bool:
        return task in self._placeholders

    def fill_placeholder(self, task: TaskRecord) -> None:
        self._placeholders.discard(task)

    def unhold(self, clients: Collection[str]) -> dict[str, ClientReplay]:
        """Lift the hold on these clients' tasks, or on the next part of very many."""
        started = self._next_part(clients) or {each: self.by_client.pop(each) for each in clients}
        for replay in started.values():
            for task in replay.tasks:
                self._tasks.unhold(task, Hold.REPLAY)
        return started

    def _next_part(self, clients: Collection[str]) -> dict[str, ClientReplay]:
        replays = {client: self.by_client[client] for client in clients}
        room = large_maps.TASKS_AT_ONCE
        if sum(len(replay.tasks) for replay in replays.values()) <= room:
            return {}
        failed = {key for replay in replays.values() for key, _ in replay.errors}
        parts = {}
        for client, replay in replays.items():
            part = replay.take_part(room, failed)
            if part.tasks:
                parts[client] = part
                room -= len(part.tasks)
        return parts

    def _on_task_forgotten(self, task: TaskRecord) -> None:
        for replay in self.by_client.values():
            replay.tasks.discard(task)
        self._placeholders.discard(task)

    # While Dask loads a graph

    def complete(self, graph: dict[Key, Any], keys: set[Key]) -> None:
        """Cut a replayed graph down to these keys, and add placeholders for the inputs it lacks."""
        client, graph_id = loading.get()
        replay = self.by_client.get(client)
        if replay is None and not self._placeholders:
            return
        needed = _needed_for(keys, graph)
        if replay:
            for key in graph.keys() - needed:
                del graph[key]
            # For a graph that was never confirmed, the client has just held a future of each input.
            graph_ids = None if graph_id in replay.order else _ANY
            self._add_placeholders(needed - graph.keys(), replay, graph_ids)
        self._just_defined = []
        for task in self._tasks.find(needed.intersection(graph)):
            if task in self._placeholders and task.ts.state == "released":
                self._placeholders.remove(task)
                task.ts.priority = None
                self._just_defined.append(task.ts)

    def take_just_defined(self) -> list[TaskState]:
        """Return the placeholders that the graph has defined. Dask is to treat them as new."""
        defined = self._just_defined
        self._just_defined = []
        return defined

    def on_tasks_made(self, touched: list[TaskRecord], new: list[TaskRecord]) -> None:
        client, graph_id = loading.get()
        if replay := self.by_client.get(client):
            self._hold(new, replay)
            self._claim(touched, replay, graph_id)
        if client in self._clients.links.by_client:
            self._graph_acks.on_graph(client, graph_id, touched, new)

    # A client's stream

    async def _load(self, client: str, keys: Collection[Key], **graph: Any) -> None:
        loading.set((client, graph.get("stimulus_id", "")))  # Each client's stream has a context.
        is_plain = not (client in self.by_client or self._placeholders)
        async with large_maps.in_parts(self._scheduler) if is_plain else contextlib.nullcontext():
            self._clients.snapshots.before_graph(graph.pop(wire.CODE, None))
            await self._scheduler.update_graph(client=client, keys=keys, **graph)  # type: ignore[arg-type]
        if client in self._clients.links.by_client:
            self._graph_acks.follow(client, graph["stimulus_id"], keys)

    def _fire_and_forget(self, client: str, keys: Collection[Key]) -> None:
        known = [key for key in keys if key in self._scheduler.tasks]
        self._scheduler.client_desires_keys(known, wire.UNATTENDED)
        self._graph_acks.follow_unattended(client, keys)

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
        replay = self.by_client.setdefault(client, ClientReplay(aliases))
        self._clients.coordination.reclaim(cast(Comm, self._clients.links.by_client[client]), locks)
        for graph_id, keys in held.items():
            self._add_placeholders(keys, replay, None)
            self._claim(self._tasks.find(keys), replay, graph_id)
            self._scheduler.client_desires_keys(keys, client)
        wanted = set(chain.from_iterable(held.values()))
        self._clients.children.after_graph(client, None, wanted)  # It may have dropped the graphs.
        loaded = await self._load_all(client, graphs, set(settled), set(unattended))
        for task in replay.tasks:
            priority = task.ts.priority
            if priority and task.graph_id in replay.order:
                task.ts.priority = priority[0], replay.order[task.graph_id], *priority[2:]
        self._fire_and_forget(client, unattended)
        self._scheduler.client_releases_keys(loaded - wanted, client)

    def _end(
        self,
        client: str,
        finished: Collection[Key],
        cancelled: Collection[Key],
        errors: Sequence[tuple[Key, dict[str, Any]]],
    ) -> None:
        replay = self.by_client[client]
        replay.is_complete = True
        replay.finished = finished
        replay.errors = errors
        self._scheduler.client_releases_keys(cancelled, client)

    async def _load_all(
        self, client: str, graphs: Sequence[dict[str, Any]], settled: set[str], unattended: set[Key]
    ) -> set[Key]:
        """Load the newest graph first, so that only what is still used of older ones returns."""
        replay = self.by_client[client]
        loaded: set[Key] = set()
        room = SPARE_TASKS
        for age, graph in enumerate(reversed(graphs), 1):
            graph_id = graph["stimulus_id"]
            replay.order[graph_id] = -age
            keys = self._needed_of(graph, replay.graph_ids_for(graph_id), unattended)
            if graph_id in settled:
                room -= len(keys) + TASKS_A_GRAPH
                if room < 0:
                    keys = [key for key in keys if not self._is_on_disk(key)]
            loaded.update(keys)
            await self._load_part(client, graph, set(keys))
        return loaded

    def _is_on_disk(self, key: Key) -> bool:
        task = self._tasks.get(key)
        return task is not None and bool(self._index.awaited_by(task, "result"))

    def _needed_of(
        self, graph: dict[str, Any], graph_ids: frozenset[str], unattended: set[Key]
    ) -> list[Key]:
        needed = []
        for key in graph["keys"]:
            task = self._tasks.get(key)
            if key in unattended or (task and task.may_come_from(graph_ids)):
                unattended.discard(key)
                needed.append(key)
        return needed

    async def _load_part(self, client: str, graph: dict[str, Any], keys: set[Key]) -> None:
        if not keys:
            self._graph_acks.follow(client, graph["stimulus_id"], ())
            return
        rest = {name: value for name, value in graph.items() if name not in ("op", "keys")}
        if isinstance(rest["actors"], list | tuple):
            rest["actors"] = [key for key in rest["actors"] if key in keys]
        await self._load(client, keys, **rest)

    def _add_placeholders(
        self, keys: Iterable[Key], replay: ClientReplay, graph_ids: frozenset[str] | None
    ) -> None:
        scheduler = self._scheduler
        unknown = (key for key in keys if key not in scheduler.tasks)
        new = self._tasks.of(scheduler.new_task(key, None, "released") for key in unknown)
        for task in new:
            task.ts.priority = 0, 0, 0  # Dask needs the priority of a parent to load its children.
        self._placeholders.update(new)
        self._hold(new, replay)
        if graph_ids:
            self._tasks.add_former_graph_ids(new, graph_ids)

    def _claim(self, tasks: list[TaskRecord], replay: ClientReplay, graph_id: str) -> None:
        self._tasks.add_former_graph_ids(tasks, replay.graph_ids_for(graph_id))
        replay.shared.update(task.key for task in tasks if Hold.REPLAY not in task.holds)

    def _hold(self, tasks: Collection[TaskRecord], replay: ClientReplay) -> None:
        replay.tasks.update(tasks)
        for task in tasks:
            self._tasks.hold(task, Hold.REPLAY)


def _needed_for(keys: set[Key], graph: Mapping[Key, Any]) -> set[Key]:
    needed = set(keys)
    stack = list(keys)
    while stack:
        if task := graph.get(stack.pop()):
            inputs = task.dependencies - needed
            stack += inputs
            needed |= inputs
    return needed
