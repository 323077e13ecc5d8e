"""In a client: attaches to each graph a snapshot of the user's modules as they are just then."""

from __future__ import annotations

import functools
import hashlib
import importlib
import sys
import threading
from typing import Any

from distributed import Client

from elastic_mpi.code import capturing
from elastic_mpi.code.loading import modules
from elastic_mpi.code.snapshot import Snapshot, Source
from elastic_mpi.engine import wire
from elastic_mpi.engine.current import current_task


class ScriptCode:
    def __init__(self, client: Client) -> None:
        self._is_a_tasks = client.id.startswith(wire.WORKER_CLIENT) or modules.is_a_worker
        self._unimported: dict[str, Source] = {}
        self._snapshot, self._changes = Snapshot({}, frozenset()), -1
        self._taking = threading.Lock()
        self.look_again()
        send = client._send_to_scheduler

        def send_with_code(message: wire.Message) -> None:
            """This runs on the caller's thread, and so before a reload on its next line."""
            if message["op"] == "update-graph":
                message[wire.CODE] = self.take()
            send(message)  # type: ignore[no-untyped-call]

        client._send_to_scheduler = send_with_code  # type: ignore[method-assign]

    def look_again(self) -> None:
        """Read the modules that the script has not imported, as a new client or a restart does."""
        if not self._is_a_tasks:
            modules.is_a_script, modules.pinned = True, None
            modules.watch()
            _give_new_code_new_keys()
            loaded = filter(None, map(sys.modules.get, list(modules.loaded)))
            self._unimported, self._changes = capturing.importable(loaded), -1

    def take(self) -> Snapshot | None:
        if self._is_a_tasks:
            task = current_task.get()
            return task.code if task else modules.pinned
        with self._taking:
            modules.watch()
            if self._changes != modules.changes:
                self._changes, loaded = modules.changes, modules.loaded.copy()
                self._snapshot = Snapshot(self._unimported | loaded, frozenset(loaded))
            return self._snapshot if self._snapshot.sources else None


@functools.cache
def _give_new_code_new_keys() -> None:
    """Dask makes a key from a function's name, so a reloaded one would get the old one's result."""
    tokenizing: Any = importlib.import_module("dask.tokenize")
    by_its_pickle = tokenizing._normalize_pickle

    def normalize(value: object) -> object:
        salt = _salt(modules.changes)
        return (by_its_pickle(value), salt) if salt else by_its_pickle(value)

    tokenizing._normalize_pickle = normalize


@functools.lru_cache(maxsize=1)
def _salt(_changes: int) -> str:
    """This is empty unless the script, or another on its pool, has had a second version."""
    loaded = sorted(modules.loaded.copy().items())
    changed = "".join(source.digest for name, source in loaded if len(modules.versions[name]) > 1)
    return changed and hashlib.sha256(changed.encode()).hexdigest()
