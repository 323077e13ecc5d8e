"""Sends a task's checkpoints out of its section, and fetches the last one back."""

from __future__ import annotations

import asyncio
import concurrent.futures
import functools
import time
from concurrent.futures import Future
from typing import Any

from dask.typing import Key
from distributed import Worker
from distributed.comm.utils import from_frames
from distributed.protocol import to_serialize

from elastic_mpi.code.sources import SourceWatcher
from elastic_mpi.core.clock import AwakeClock
from elastic_mpi.core.results.cost import SMALL
from elastic_mpi.engine.comm.calls import RetryingCalls
from elastic_mpi.engine.packing import pack_value
from elastic_mpi.engine.wire import TaskReport
from elastic_mpi.engine.worker.folder import FolderAccess

POLL_INTERVAL = 0.2


class Checkpointer:
    def __init__(
        self, worker: Worker, calls: RetryingCalls, folder: FolderAccess, sources: SourceWatcher
    ) -> None:
        self._worker = worker
        self._calls = calls
        self._folder = folder
        self._sources = sources
        self._loop = asyncio.get_running_loop()

    async def fetch(self, key: Key) -> Any:
        """Return a task's last checkpoint, from its file if this worker can read that."""
        scheduler = self._worker.scheduler
        if file := await scheduler.find_checkpoint(key=key):
            path, nbytes, label = file
            if frames := await self._folder.read(path, label, nbytes):
                return await from_frames(frames)
        return await scheduler.get_checkpoint(key=key)

    def send(
        self,
        key: Key,
        state: bytes,
        report: TaskReport,
        previous: Future[None] | None,
        *,
        durably: bool,
    ) -> Future[None]:
        """Start sending a checkpoint, from any thread. It never overtakes `previous`."""
        if previous and not self._calls.is_open:
            previous.cancel()  # Only the newest checkpoint waits for a coordinator.
        return asyncio.run_coroutine_threadsafe(
            self._send(key, state, report, previous, durably), self._loop
        )

    def wait(self, sent: Future[None], seconds: float) -> None:
        """Wait for a checkpoint to arrive, but let the task run on if there is no coordinator."""
        waited = AwakeClock()
        while self._calls.is_open:
            if sent.done() or waited.read(time.monotonic()) > seconds:
                return sent.result(0)
            concurrent.futures.wait([sent], POLL_INTERVAL)

    async def _send(
        self,
        key: Key,
        state: bytes,
        report: TaskReport,
        previous: Future[None] | None,
        durably: bool,
    ) -> None:
        if previous and not previous.done():
            await asyncio.wait([asyncio.wrap_future(previous)])
        await self._calls.wait_until_open()
        scheduler = self._worker.scheduler
        ts = self._worker.state.tasks.get(key)
        if ts is None:
            return
        # The run id may have changed, as a task that is cancelled and submitted again runs on.
        attempt = {"key": key, "run_id": ts.run_id}
        evidence = {"sources": self._sources.all(), "report": report}
        put = functools.partial(scheduler.put_checkpoint, **attempt, **evidence, durably=durably)
        if len(state) > SMALL:

            async def reserve(size: int) -> Any:
                return await scheduler.reserve_checkpoint(**attempt, size=size)

            saved = await self._folder.write("checkpoint", key, pack_value(state), reserve)
            put = functools.partial(put, file=saved.get("file"))
            if "written" in saved:
                await put()
            if "unwritten" not in saved and "stalled" not in saved:
                return  # The coordinator has it, or has warned that there is no room.
        await put(state=to_serialize(state))
