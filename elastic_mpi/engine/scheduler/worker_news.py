"""Reads a worker's stream in batches while that worker goes through many quick tasks.

A worker sends a message before each task. To be woken for each would cost the coordinator as
much as the task's own bookkeeping.
"""

from __future__ import annotations

import asyncio
from typing import Any

from distributed.comm import Comm
from distributed.scheduler import WorkerState

from elastic_mpi.core.placement.pacing import news_can_wait
from elastic_mpi.engine.comm.small import read_arrived
from elastic_mpi.engine.compat.probe import works
from elastic_mpi.engine.compat.uses import Patch


class WorkerNews:
    """To Dask it is the comm."""

    def __init__(self, comm: Comm, ws: WorkerState) -> None:
        self._comm, self._ws = comm, ws

    def __getattr__(self, name: str) -> Any:
        return getattr(self._comm, name)

    async def read(self) -> list[Any]:
        tasks_per_thread = len(self._ws.processing) / self._ws.nthreads
        if works(Patch.SMALL_MESSAGES) and (seconds := news_can_wait(tasks_per_thread)):
            await asyncio.sleep(seconds)
        batches = await self._comm.read(), *read_arrived(self._comm)
        return [message for batch in batches for message in _as_batch(batch)]


def _as_batch(read: Any) -> Any:
    return read if isinstance(read, list | tuple) else (read,)
