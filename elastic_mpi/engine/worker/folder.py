"""A worker's own reads and writes in the state folder. None of them can hang the worker."""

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
GIVE_UP_AFTER = 6  # times the patience for so many bytes

Reserve = Callable[[int], Awaitable[dict[str, Any] | None]]  # asks the coordinator for a file


class Folder:
    def __init__(self, threads: int) -> None:
        self._disk = DiskThreads(threads)
        self._failure, self._retry_at = "", 0.0

    @property
    def stalled(self) -> bool:
        return self._disk.overdue

    def close(self) -> None:
        self._disk.close()

    async def call(self, call: Callable[[], T], nbytes: int) -> T:
        """Raises `TimeoutError` if the disk takes far too long for so many bytes."""
        patience = timeout_for(nbytes)
        work = asyncio.wrap_future(self._disk.submit(call, patience))
        if not await ends_within(work, GIVE_UP_AFTER * patience):
            work.cancel()
            raise TimeoutError("the state folder does not answer")
        return work.result()

    async def write(
        self, kind: str, key: Key, frames: Sequence[Frame], reserve: Reserve
    ) -> TaskReport:
        """With nothing in the notes but the size, there was no room."""
        label = Label(kind, repr(key), None, {})
        notes: TaskReport = {"size": (size := files.record_size(label, frames))}
        if self.stalled:
            return {**notes, "stalled": True}
        if time.monotonic() < self._retry_at:
            return {**notes, "unwritten": self._failure}
        if (grant := await reserve(size)) is None:
            return notes
        if not grant:
            return {**notes, "unwritten": "the coordinator has no disk"}
        notes["file"] = grant["name"]

        def timed_write() -> float:
            began = time.monotonic()
            files.write_record(grant["path"], label, frames)
            return time.monotonic() - began

        try:
            seconds = await self.call(timed_write, size)
        except TimeoutError:
            return {**notes, "stalled": True}
        except OSError as error:
            self._failure, self._retry_at = str(error), time.monotonic() + RETRY_AFTER
            return {**notes, "unwritten": self._failure}
        return {**notes, "written": seconds}

    async def read(self, path: str, label: str, nbytes: int) -> Sequence[Frame] | None:
        """None if it cannot. The coordinator then tries, and it alone judges what is damage."""
        if self.stalled:
            return None
        try:
            return await self.call(functools.partial(files.read_record, path, label), nbytes)
        except (OSError, Damaged):
            return None
