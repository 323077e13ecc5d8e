"""Reads and writes the state folder for a worker, in such a way that no call can hang it."""

from __future__ import annotations

import asyncio
import functools
import time
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, TypeVar

from dask.typing import Key

from elastic_mpi.core.results.cost import timeout_for
from elastic_mpi.engine.wire import TaskReport
from elastic_mpi.runtime.disk_threads import DiskThreads, ends_within
from elastic_mpi.store.results import files
from elastic_mpi.store.results.records import Damaged, Frame, Label

T = TypeVar("T")

RETRY_AFTER = 30.0
GIVE_UP_FACTOR = 6  # A call is given up after this many times the usual timeout.

# This asks the coordinator for a file of a given size.
Reserve = Callable[[int], Awaitable[dict[str, Any] | None]]


class FolderAccess:
    def __init__(self, threads: int) -> None:
        self._disk = DiskThreads(threads)
        self._failure = ""
        self._retry_at = 0.0

    @property
    def stalled(self) -> bool:
        return self._disk.overdue

    def close(self) -> None:
        self._disk.close()

    async def call(self, call: Callable[[], T], nbytes: int) -> T:
        """Run a disk call. Raise `TimeoutError` if it takes far too long for so many bytes."""
        timeout = timeout_for(nbytes)
        work = asyncio.wrap_future(self._disk.submit(call, timeout))
        if not await ends_within(work, GIVE_UP_FACTOR * timeout):
            work.cancel()
            raise TimeoutError("the state folder does not answer")
        return work.result()

    async def write(
        self, kind: str, key: Key, frames: Sequence[Frame], reserve: Reserve
    ) -> TaskReport:
        """Write frames to a new file. A report that has only the size means there was no room."""
        label = Label(kind, repr(key), None, {})
        size = files.record_size(label, frames)
        report: TaskReport = {"size": size}
        if self.stalled:
            return {**report, "stalled": True}
        if time.monotonic() < self._retry_at:
            return {**report, "unwritten": self._failure}
        grant = await reserve(size)
        if grant is None:
            return report
        if not grant:
            return {**report, "unwritten": "the coordinator has no disk"}
        report["file"] = grant["name"]

        def timed_write() -> float:
            began = time.monotonic()
            files.write_record(grant["path"], label, frames)
            return time.monotonic() - began

        try:
            seconds = await self.call(timed_write, size)
        except TimeoutError:
            return {**report, "stalled": True}
        except OSError as error:
            self._failure = str(error)
            self._retry_at = time.monotonic() + RETRY_AFTER
            return {**report, "unwritten": self._failure}
        return {**report, "written": seconds}

    async def read(self, path: str, label: str, nbytes: int) -> Sequence[Frame] | None:
        """Return a file's frames, or None if this worker cannot read them.

        The coordinator then tries, and it alone judges whether the file is damaged.
        """
        if self.stalled:
            return None
        try:
            return await self.call(functools.partial(files.read_record, path, label), nbytes)
        except (OSError, Damaged):
            return None
