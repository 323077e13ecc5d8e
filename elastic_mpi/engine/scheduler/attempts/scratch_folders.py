"""Deletes the folders that tasks share beside their output, once none of them can run again."""

from __future__ import annotations

import asyncio
import functools
import shutil
from concurrent.futures import Future

from distributed.scheduler import TaskState

from elastic_mpi.runtime.disk_threads import DiskThreads, ends_within

DELETE_TIMEOUT = 10.0


class ScratchFolders:
    def __init__(self) -> None:
        self._folders: dict[TaskState, str] = {}
        self._users: dict[str, set[TaskState]] = {}
        self._disk = DiskThreads(1)
        self._last: Future[None] | None = None

    def add(self, ts: TaskState, folder: str) -> None:
        self._users.setdefault(self._folders.setdefault(ts, folder), set()).add(ts)

    def forget(self, ts: TaskState) -> None:
        if folder := self._folders.pop(ts, None):
            self._users[folder].remove(ts)
            if not self._users[folder]:
                self._delete(folder)

    async def close(self, *, for_good: bool) -> None:
        """Unless the pool ends for good, a successor's tasks may need those that are in use."""
        for folder in list(self._users) if for_good else ():
            self._delete(folder)
        self._folders.clear()
        if self._last:
            await ends_within(asyncio.wrap_future(self._last), DELETE_TIMEOUT)
        self._disk.close()

    def _delete(self, folder: str) -> None:
        del self._users[folder]
        delete = functools.partial(shutil.rmtree, folder, ignore_errors=True)
        self._last = self._disk.submit(delete, DELETE_TIMEOUT)
