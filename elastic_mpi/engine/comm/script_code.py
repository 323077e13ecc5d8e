"""Attaches to each graph of a client a snapshot of the user's modules as they are just then."""

from __future__ import annotations

import asyncio
import functools
import hashlib
import importlib
import sys
import threading
from concurrent.futures import Future
from contextlib import AbstractContextManager
from typing import Any

from distributed import Client

from elastic_mpi.code import capturing
from elastic_mpi.code.loading import modules
from elastic_mpi.code.snapshot import Snapshot, Source
from elastic_mpi.engine import wire
from elastic_mpi.engine.comm.disk import start_disk_call
from elastic_mpi.engine.compat import patches
from elastic_mpi.engine.current import current_task


class ScriptCode:
    """The source of one client's snapshots. A task's client passes on the task's own snapshot."""

    def __init__(self, client: Client, scheduler_address: str) -> None:
        self._is_in_task = client.id.startswith(wire.WORKER_CLIENT) or modules.is_worker
        self._scan: Future[dict[str, Source]] | None = None
        self._snapshot = Snapshot({}, frozenset())
        self._taken_at: object = None  # It stays valid until another scan or import.
        self._lock = threading.Lock()
        if not self._is_in_task:
            patches.for_clients.hold(scheduler_address)
            patches.for_clients.apply(_salted_keys)
            patches.for_clients.apply(modules.given_back)
        self.rescan()
        send = client._send_to_scheduler

        def send_with_code(message: wire.Message) -> None:
            # This runs on the caller's thread, and so before a reload on the caller's next line.
            if message["op"] == "update-graph":
                message[wire.CODE] = self.take()
            send(message)  # type: ignore[no-untyped-call]

        client._send_to_scheduler = send_with_code  # type: ignore[method-assign]

    def rescan(self) -> None:
        """Start reading the modules that the script has not imported, but its tasks could."""
        if not self._is_in_task:
            modules.is_script = True
            modules.pinned = None
            self._scan = start_disk_call(_read_unimported)

    async def wait_for_scan(self) -> None:
        if self._scan:
            await asyncio.wrap_future(self._scan)

    def take(self) -> Snapshot | None:
        """Return the snapshot for a graph that is submitted now, if it needs one."""
        if self._scan is None:
            task = current_task.get()
            return task.code if task else modules.pinned
        with self._lock:
            scan = self._scan
            unimported = scan.result()
            modules.watch()
            if self._taken_at != (scan, modules.changes):
                self._taken_at = scan, modules.changes
                loaded = modules.loaded.copy()
                self._snapshot = Snapshot(unimported | loaded, frozenset(loaded))
            return self._snapshot if self._snapshot.sources else None


def _read_unimported() -> dict[str, Source]:
    modules.watch()
    return capturing.importable(filter(None, map(sys.modules.get, list(modules.loaded))))


def _salted_keys() -> AbstractContextManager[None]:
    """Give new code new keys.

    Dask makes a key from a function's name, so a reloaded function would get the old result.
    """
    tokenizing: Any = importlib.import_module("dask.tokenize")
    normalize_pickle = tokenizing._normalize_pickle

    def normalize(value: object) -> object:
        salt = _salt(modules.changes)
        return (normalize_pickle(value), salt) if salt else normalize_pickle(value)

    return patches.replaced(tokenizing, "_normalize_pickle", normalize)


@functools.lru_cache(maxsize=1)
def _salt(_changes: int) -> str:
    """Return text to add to keys, which is empty until a module has had a second version.

    That version may be this script's, or that of another script on its pool.
    """
    loaded = sorted(modules.loaded.copy().items())
    changed = "".join(source.digest for name, source in loaded if len(modules.versions[name]) > 1)
    return changed and hashlib.sha256(changed.encode()).hexdigest()
