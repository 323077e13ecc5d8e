"""Tells the store from time to time how much its disk has free, for the default --keep-limit."""

from __future__ import annotations

import asyncio
import functools
import logging
import math

from elastic_mpi.engine.scheduler.state.pool import PoolState
from elastic_mpi.runtime.disk_threads import in_thread
from elastic_mpi.site.disk_space import free_bytes

logger = logging.getLogger(__name__)

MEASURE_EVERY = 15.0


class DiskWatch:
    def __init__(self, state: PoolState) -> None:
        self._store = state.store
        self._clock = state.clock
        self._due_at = -math.inf
        self._asking: asyncio.Future[int | None] | None = None

    def tick(self) -> None:
        if self._asking and self._asking.done():
            answer = self._asking
            self._asking = None
            try:
                if (free := answer.result()) is not None:
                    self._store.measured(free)
            except OSError as error:  # The next write tells the user, if the fault lasts.
                logger.debug("Cannot tell how much room the state folder has: %s", error)
        folder = self._store.folder
        is_due = self._store.limit.given is None and self._clock() >= self._due_at
        if folder and is_due and not self._asking:
            self._due_at = self._clock() + MEASURE_EVERY
            self._asking = in_thread(functools.partial(free_bytes, folder))
