"""Which script each client and each task belongs to. A script is a process that has clients."""

from __future__ import annotations

import secrets
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from enum import Enum, auto

from distributed.scheduler import TaskState

from elastic_mpi.core.resume.misses import Asked
from elastic_mpi.store.results.copies import Copy


class Fate(Enum):
    OPEN = auto()
    SUCCEEDED = auto()
    FAILED = auto()


@dataclass(eq=False)
class ScriptRecord:
    process: str | None  # as it calls itself, if it will tell how it ends
    name: str = field(default_factory=lambda: secrets.token_hex(6))
    fate: Fate = Fate.OPEN
    clients: set[str] = field(default_factory=set)
    held: dict[Copy, None] = field(default_factory=dict)  # released, in order, in case it fails
    lent: set[Copy] = field(default_factory=set)  # the same, on offer to others
    orphaned: set[Copy] = field(default_factory=set)  # by a client that died, on offer to all
    matched: set[Copy] = field(default_factory=set)  # offers that it asked for and did not take
    modules: Mapping[str, str] = field(default_factory=dict)  # the digests of its last snapshot
    # For the log
    asked: Asked = field(default_factory=Asked)
    objections: dict[Copy, str] = field(default_factory=dict)
    reused: int = 0
    has_overlooked: bool = False
    last_report: str = ""


class Scripts:
    def __init__(self) -> None:
        self.open: dict[ScriptRecord, None] = {}
        self._by_process: dict[str, ScriptRecord] = {}
        self._by_client: dict[str, ScriptRecord] = {}
        self._owners: dict[TaskState, ScriptRecord] = {}
        self.asked_for: set[TaskState] = set()  # for its own sake, if only for a moment
        self._latest = ScriptRecord(None)  # to have submitted anything

    def of_process(self, process: str) -> ScriptRecord | None:
        return self._by_process.get(process)

    def of_client(self, client: str) -> ScriptRecord | None:
        return self._by_client.get(client)

    def owner_of(self, ts: TaskState) -> ScriptRecord:
        return self._owners.get(ts, self._latest)

    def connected(self, client: str, process: str | None) -> None:
        script = self._by_process.get(process or "") or ScriptRecord(process)
        if process:
            self._by_process[process] = script
        script.clients.add(client)
        self._by_client[client] = script
        self.open[script] = None

    def left(self, client: str) -> ScriptRecord | None:
        """Returns its script, if that has no other."""
        if script := self._by_client.pop(client, None):
            script.clients.discard(client)
        return script if script and not script.clients else None

    def ended(self, script: ScriptRecord, fate: Fate) -> None:
        """A process that connects again is a new script."""
        script.fate = fate
        self.open.pop(script, None)
        if self._by_process.get(script.process or "") is script:
            del self._by_process[script.process or ""]

    def submitter(self, client: str, parent: TaskState | None) -> ScriptRecord:
        """What a task submits belongs to the script that the task does."""
        if parent:
            return self.owner_of(parent)
        self._latest = self._by_client.get(client, self._latest)
        return self._latest

    def own(self, script: ScriptRecord, tasks: Iterable[TaskState]) -> None:
        self._owners.update(dict.fromkeys(tasks, script))

    def forget(self, ts: TaskState) -> None:
        self._owners.pop(ts, None)
        self.asked_for.discard(ts)
