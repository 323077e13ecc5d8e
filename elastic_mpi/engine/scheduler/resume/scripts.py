"""Knows which script each client and each task belongs to, and which scripts have succeeded."""

from __future__ import annotations

import secrets
from collections.abc import Collection, Iterable
from typing import NamedTuple

from elastic_mpi.code.snapshot import Snapshot
from elastic_mpi.core.resume.retention import SCRIPT
from elastic_mpi.engine.scheduler.state.records import TaskRecord
from elastic_mpi.engine.scheduler.state.scripts import ScriptRecord
from elastic_mpi.store.results.copies import Copy


class Graph(NamedTuple):
    """Says who submits the graph that Dask is loading."""

    client: str = ""
    parent: TaskRecord | None = None  # A task submits it.
    has_actors: bool = False


class Scripts:
    def __init__(self) -> None:
        self.succeeded: set[str] = set()  # These are signatures.
        self._common_signature: str | None = None
        self._by_process: dict[str, ScriptRecord] = {}
        self._by_client: dict[str, ScriptRecord] = {}
        self._latest = self._new_record(None)  # This is the last one to have submitted anything.

    @property
    def open(self) -> Collection[ScriptRecord]:
        """Return the scripts that have a client."""
        return self._by_process.values()

    def of_process(self, process: str) -> ScriptRecord | None:
        return self._by_process.get(process)

    def owner_of(self, task: TaskRecord) -> ScriptRecord:
        return task.script or self._latest

    def is_finished(self, copy: Copy) -> bool:
        """Return whether the last script that had a use for a copy is known to have succeeded."""
        return copy.label.meta.get(SCRIPT) in self.succeeded

    def share_a_signature(self) -> str:
        """Give all scripts that are yet to come one signature, so that one exit code ends them."""
        self._common_signature = secrets.token_hex(8)
        return self._common_signature

    def add_client(self, client: str, process: str | None) -> ScriptRecord:
        script = self._by_process.get(process or client) or self._new_record(process or client)
        script.connected.add(client)
        self._by_process[script.process] = script
        self._by_client[client] = script
        return script

    def _new_record(self, process: str | None) -> ScriptRecord:
        process = process or secrets.token_hex(8)
        return ScriptRecord(process, self._common_signature or process)

    def remove_client(self, client: str) -> ScriptRecord | None:
        """Forget a client. If it was the last of its script, forget that too, and return it."""
        script = self._by_client.pop(client, None)
        if script is None:
            return None
        script.connected.discard(client)
        return None if script.connected else self._by_process.pop(script.process)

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
