"""Knows which script each client and each task belongs to."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from elastic_mpi.code.snapshot import Snapshot
from elastic_mpi.engine.scheduler.state.pool import PoolState
from elastic_mpi.engine.scheduler.state.records import TaskRecord
from elastic_mpi.engine.scheduler.state.scripts import Fate, ScriptRecord


class Graph(NamedTuple):
    """Says who submits the graph that Dask is loading."""

    client: str = ""
    parent: TaskRecord | None = None  # A task submits it.
    has_actors: bool = False


class Scripts:
    def __init__(self, state: PoolState) -> None:
        self._state = state
        self.open: dict[ScriptRecord, None] = {}
        self._by_process: dict[str, ScriptRecord] = {}
        self._by_client: dict[str, ScriptRecord] = {}
        self._latest = ScriptRecord(None)  # This is the last one to have submitted anything.

    def of_process(self, process: str) -> ScriptRecord | None:
        return self._by_process.get(process)

    def of_client(self, client: str) -> ScriptRecord | None:
        return self._by_client.get(client)

    def owner_of(self, task: TaskRecord) -> ScriptRecord:
        return task.script or self._latest

    def add_client(self, client: str, process: str | None) -> None:
        script = self._by_process.get(process or "") or ScriptRecord(process)
        if process:
            self._by_process[process] = script
        script.connected.add(client)
        self._by_client[client] = script
        self.open[script] = None

    def remove_client(self, client: str) -> ScriptRecord | None:
        """Forget a client, and return its script if that has no other."""
        script = self._by_client.pop(client, None)
        if script:
            script.connected.discard(client)
        return script if script and not script.connected else None

    def end(self, script: ScriptRecord, fate: Fate) -> None:
        """Close a script's record. If its process connects again, that is a new script."""
        script.fate = fate
        self.open.pop(script, None)
        if script.process and self._by_process.get(script.process) is script:
            del self._by_process[script.process]

    def submitter(self, client: str, parent: TaskRecord | None) -> ScriptRecord:
        """Return the script behind a graph. What a task submits belongs to that task's script."""
        if parent:
            return self.owner_of(parent)
        self._latest = self._by_client.get(client, self._latest)
        return self._latest

    def own(self, script: ScriptRecord, tasks: Iterable[TaskRecord]) -> None:
        for task in tasks:
            task.script = script

    def note_snapshot(self, graph: Graph, snapshot: Snapshot) -> None:
        self.submitter(graph.client, graph.parent).modules = snapshot.digests
