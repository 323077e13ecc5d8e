"""Knows which snapshot of the user's modules each task is to run with, and hands it to workers."""

from __future__ import annotations

from collections.abc import Iterable
from contextvars import ContextVar
from weakref import WeakValueDictionary

from distributed.protocol import to_serialize

from elastic_mpi.code.loading import modules
from elastic_mpi.code.snapshot import Snapshot
from elastic_mpi.core.pool.sections import Rank
from elastic_mpi.engine import wire
from elastic_mpi.engine.compat import patches
from elastic_mpi.engine.scheduler.clients.links import Links, Session
from elastic_mpi.engine.scheduler.state.pool import PoolState
from elastic_mpi.engine.scheduler.state.records import TaskRecord, WorkerRecord
from elastic_mpi.errors import ElasticMPIError

# Each client's stream has a context of its own.
_of_the_graph: ContextVar[Snapshot | None] = ContextVar("snapshot", default=None)


class Snapshots:
    def __init__(self, state: PoolState, links: Links) -> None:
        self._scheduler = state.scheduler
        self._links = links
        self._by_id: WeakValueDictionary[str, Snapshot] = WeakValueDictionary()
        self._of_clients: dict[str, list[Snapshot]] = {}
        self._for_next_worker: dict[str, Snapshot] = {}  # This is by the peer of its rank.
        self._latest = ""
        links.script_linked.subscribe(self._tell_of_versions)

    # From clients

    def add(self, client: str, packed: bytes) -> None:
        new = Snapshot.unpack(packed)
        snapshot = self._by_id.setdefault(new.id, new)
        self._of_clients.setdefault(client, []).append(snapshot)
        if snapshot is new:
            for session in self._links.scripts:
                session.send(_versions_in(snapshot))

    def on_client_left(self, client: str) -> None:
        self._of_clients.pop(client, None)

    def before_graph(self, snapshot_id: str | None) -> None:
        """Switch to a graph's snapshot, as Dask imports the user's modules to unpickle it."""
        snapshot = self._by_id[snapshot_id] if snapshot_id else None
        _of_the_graph.set(snapshot)
        if snapshot and snapshot is not modules.pinned and not modules.is_script:
            modules.uploads = self._scheduler.local_directory
            patches.for_schedulers.apply(modules.given_back)
            modules.watch()
            modules.switch_to(snapshot)
        self._latest = snapshot_id or self._latest

    def assign(self, tasks: Iterable[TaskRecord]) -> Snapshot | None:
        """Give new tasks the snapshot of the graph that is being loaded, and return it."""
        snapshot = _of_the_graph.get()
        if snapshot:
            for task in tasks:
                task.snapshot = snapshot
        return snapshot

    def has_module(self, module: str) -> bool:
        """Return whether some script has given its version of this module."""
        return any(module in snapshot.sources for snapshot in self._by_id.values())

    def _tell_of_versions(self, session: Session) -> None:
        for snapshot in self._by_id.values():
            session.send(_versions_in(snapshot))

    # For workers

    def for_a_new_worker(self, peer: str) -> object:
        """Serve a starting worker, whose preloads and plugins may import the user's modules."""
        snapshot = self._for_next_worker.pop(peer, None) or self._by_id.get(self._latest)
        return snapshot and to_serialize(snapshot.packed)

    def choose_for_next_worker(self, rank: Rank, snapshot: Snapshot) -> None:
        self._for_next_worker[rank.peer] = snapshot

    def refuse(self, task: TaskRecord, error: ElasticMPIError) -> None:
        """Have a task fail when it is next sent, as no worker can run it with its snapshot."""
        task.snapshot_error = error

    def send_ahead(self, task: TaskRecord, worker: WorkerRecord) -> str | None:
        """Send a worker the task's snapshot unless it has it, and return the snapshot's id."""
        snapshot = task.snapshot
        if snapshot is None:
            return None
        if error := task.snapshot_error:
            task.snapshot_error = None
            raise error
        sent = worker.ws.extra[wire.CODE]
        if snapshot.id not in sent:
            worker.ws.extra[wire.CODE] = (*sent, snapshot.id)
            self._scheduler.worker_send(worker.address, wire.code(snapshot.packed))
        return snapshot.id


def _versions_in(snapshot: Snapshot) -> wire.Message:
    digests = {name: snapshot.digests[name] for name in snapshot.imported}
    return {"op": wire.VERSIONS, "digests": digests}
