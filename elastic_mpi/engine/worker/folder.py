"""Reads and writes the state folder for a worker, in such a way that no call can hang it."""

from __future__ import annotations

import asyncio
import functools
import time
from collections.abc import Callable
from typing import Any, TypeVar

from dask.typing import Key

from elastic_mpi.core.results.cost import timeout_for
from elastic_mpi.engine import pickling
from elastic_mpi.engine.wire import FileGrant, TaskReport
from elastic_mpi.runtime.disk_threads import DiskThreads, ends_within
from elastic_mpi.store.folder import is_lack_of_room
from elastic_mpi.store.results import values

T = TypeVar("T")

RETRY_AFTER = 30.0
GIVE_UP_FACTOR = 6  # A call is given up after this many times the usual timeout.


def file_size(key: Key, value_size: int) -> int:
    return values.file_size(repr(key), value_size)


def write_value(grant: FileGrant, key: Key, value: object, **options: Any) -> None:
    values.write(grant["path"], repr(key), functools.partial(pickling.dump, value), **options)


def read_value(path: str, label: str) -> Any:
    return values.read(path, label, pickling.load)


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

    def why_not_to_write(self) -> TaskReport:
        """Return a report if the folder is known to hang or to fail."""
        if self.stalled:
            return {"stalled": True}
        return {"unwritten": self._failure} if time.monotonic() < self._retry_at else {}

    async def write(
        self, grant: FileGrant, key: Key, value: object, nbytes: int, is_wanted: Callable[[], bool]
    ) -> TaskReport:
        """Write a result to its file. Raise if it cannot be pickled, or is no longer wanted."""

        def timed_write() -> TaskReport:
            began = time.monotonic()
            cpu_before = time.thread_time()
            write_value(grant, key, value, is_wanted=is_wanted)
            return {"written": time.monotonic() - began, "cpu": time.thread_time() - cpu_before}

        try:
            return await self.call(timed_write, nbytes)
        except TimeoutError:
            return {"stalled": True}
        except OSError as error:
            if is_lack_of_room(error):  # The coordinator knows when there is room again.
                return {"disk_full": True}
            self._failure = str(error)
            self._retry_at = time.monotonic() + RETRY_AFTER
            return {"unwritten": self._failure}
