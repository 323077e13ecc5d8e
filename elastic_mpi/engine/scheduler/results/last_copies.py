"""Holds what a client has had to its end, until the copies that are on their way have arrived.

Dask would release those results at once, and a script would leave nothing of its last work.
"""

from __future__ import annotations

import time
from collections.abc import Collection

from dask.typing import Key

from elastic_mpi.engine import wire
from elastic_mpi.engine.scheduler.results.copier import Copier
from elastic_mpi.engine.scheduler.results.keeper import Keeper
from elastic_mpi.engine.scheduler.resume import Resume
from elastic_mpi.engine.scheduler.state.pool import PoolState
from elastic_mpi.engine.scheduler.state.records import TaskRecord

HOLDER = "elastic-mpi-last-copies"  # Dask takes this for a client.
TIMEOUT = 60.0


class LastCopies:
    def __init__(self, state: PoolState, resume: Resume, keeper: Keeper, copier: Copier) -> None:
        self._state = state
        self._scheduler = state.scheduler
        self._retention = resume.retention
        self._ledger = keeper.ledger
        self._copier = copier
        self._deadlines: dict[TaskRecord, float] = {}

    def before_client_leaves(self, client: str) -> None:
        held = self._scheduler.clients.get(client)
        if held is None or client.startswith(wire.WORKER_CLIENT) or self._state.store.broken:
            return
        unsaved = list(filter(self._ledger.wants_a_copy, self._state.tasks.of(held.wants_what)))
        if unsaved:
            self._deadlines.update(dict.fromkeys(unsaved, time.monotonic() + TIMEOUT))
            self._scheduler.client_desires_keys([task.key for task in unsaved], HOLDER)
            self._copier.hurry(unsaved)

    def before_graph(self, keys: Collection[Key]) -> None:
        """Let go if a graph has known keys, as it must not get a value that nobody has checked."""
        if self._deadlines and any(key in self._scheduler.tasks for key in keys):
            self._release(list(self._deadlines))

    def tick(self) -> None:
        now = time.monotonic()
        is_being_saved = self._ledger.is_being_saved
        ended = [t for t, end in self._deadlines.items() if now > end or not is_being_saved(t)]
        if ended:
            self._release(ended)

    def _release(self, tasks: list[TaskRecord]) -> None:
        for task in tasks:
            del self._deadlines[task]
        if HOLDER in self._scheduler.clients:
            with self._retention.client_closes.set_to(True):
                self._scheduler.client_releases_keys([task.key for task in tasks], HOLDER)
        if not self._deadlines:
            self._scheduler.clients.pop(HOLDER, None)
