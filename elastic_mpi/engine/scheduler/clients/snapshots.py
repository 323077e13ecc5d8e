"""Knows which snapshot of the user's modules each task is to run with, and hands it to workers."""

from __future__ import annotations

from collections.abc import Iterable
from contextvars import ContextVar
from weakref import WeakValueDictionary

from distributed import Scheduler
from distributed.protocol import to_serialize
from distributed.scheduler import TaskState, WorkerState

from elastic_mpi.code.loading import modules
from elastic_mpi.code.snapshot import Snapshot
from elastic_mpi.engine import wire
from elastic_mpi.engine.scheduler.clients.links import Links
from elastic_mpi.errors import ElasticMPIError

_of_the_graph: ContextVar[Snapshot | None] = ContextVar("snapshot", default=None)


class Snapshots:
    def __init__(self, scheduler: Scheduler, links: Links) -> None:
        self._scheduler, self._links = scheduler, links
        self._by_id: WeakValueDictionary[str, Snapshot] = WeakValueDictionary()
        self._of_clients: dict[str, list[Snapshot]] = {}
        self._of_tasks: dict[TaskState, Snapshot] = {}
        self._latest = ""
        self.wanted: dict[str, Snapshot] = {}  # for the next worker of a rank, by its peer
        self.impossible: dict[TaskState, ElasticMPIError] = {}
        links.introduce = self._other_versions

    # From clients

    def add(self, client: str, packed: bytes) -> None:
        new = Snapshot.unpack(packed)
        snapshot = self._by_id.setdefault(new.id, new)
        self._of_clients.setdefault(client, []).append(snapshot)
        for session in self._links.scripts if snapshot is new else ():
            session.send(_versions_in(snapshot))

    def client_left(self, client: str) -> None:
        self._of_clients.pop(client, None)

    def graph_comes(self, snapshot_id: str | None) -> None:
        """Call this just before Dask unpickles a graph, which imports the user's modules here."""
        snapshot = self._by_id[snapshot_id] if snapshot_id else None
        _of_the_graph.set(snapshot)  # Each client's stream has a context of its own.
        if snapshot and snapshot is not modules.pinned and not modules.is_a_script:
            modules.uploads = self._scheduler.local_directory
            modules.watch()
            modules.switch_to(snapshot)
        self._latest = snapshot_id or self._latest

    def were_made(self, tasks: Iterable[TaskState]) -> Snapshot | None:
        if snapshot := _of_the_graph.get():
            self._of_tasks.update(dict.fromkeys(tasks, snapshot))
        return snapshot

    def _other_versions(self) -> list[wire.Message]:
        return [_versions_in(snapshot) for snapshot in self._by_id.values()]

    # For workers

    def of(self, ts: TaskState) -> Snapshot | None:
        return self._of_tasks.get(ts)

    def for_a_new_worker(self, peer: str) -> object:
        """Its preloads and plugins may import the user's modules before any task does."""
        snapshot = self.wanted.pop(peer, None) or self._by_id.get(self._latest)
        return snapshot and to_serialize(snapshot.packed)

    def send_ahead_of(self, ts: TaskState, ws: WorkerState) -> str | None:
        if (snapshot := self._of_tasks.get(ts)) is None:
            return None
        if error := self.impossible.pop(ts, None):
            raise error
        if snapshot.id not in (has := ws.extra[wire.CODE]):
            ws.extra[wire.CODE] = (*has, snapshot.id)
            self._scheduler.worker_send(ws.address, wire.code(snapshot.packed))
        return snapshot.id

    def include(self, module: str) -> bool:
        """Whether some script has given its version of this module."""
        return any(module in snapshot.sources for snapshot in self._by_id.values())

    def forget(self, ts: TaskState) -> None:
        self._of_tasks.pop(ts, None)
        self.impossible.pop(ts, None)


def _versions_in(snapshot: Snapshot) -> wire.Message:
    digests = {name: snapshot.digests[name] for name in snapshot.imported}
    return {"op": wire.VERSIONS, "digests": digests}
