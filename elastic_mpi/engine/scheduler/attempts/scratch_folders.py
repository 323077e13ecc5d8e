"""Deletes the folders that tasks share beside their output, once none of them can run again."""

from __future__ import annotations

import asyncio
import functools
import shutil
from collections import Counter
from concurrent.futures import Future

from elastic_mpi.engine.scheduler.state.pool import PoolState
from elastic_mpi.engine.scheduler.state.records import TaskRecord
from elastic_mpi.runtime.disk_threads import DiskThreads, ends_within

DELETE_TIMEOUT = 10.0


class ScratchFolders:
    def __init__(self, state: PoolState) -> None:
        self._user_counts: Counter[str] = Counter()
        self._disk = DiskThreads(1)
        self._last_deletion: Future[None] | None = None
        state.events.task_forgotten.subscribe(self._on_task_forgotten)

    def add(self, task: TaskRecord, folder: str) -> None:
        if task.scratch_folder is None:
            task.scratch_folder = folder
            self._user_counts[folder] += 1

    async def close(self, *, for_good: bool) -> None:
        """Delete all folders if the pool ends for good. A successor's tasks may need them."""
        for folder in list(self._user_counts) if for_good else ():
            self._delete(folder)
        self._user_counts.clear()
        if self._last_deletion:
            await ends_within(asyncio.wrap_future(self._last_deletion), DELETE_TIMEOUT)
        self._disk.close()

    def _on_task_forgotten(self, task: TaskRecord) -> None:
        folder = task.scratch_folder
        if folder and folder in self._user_counts:
            self._user_counts[folder] -= 1
            if not self._user_counts[folder]:
                self._delete(folder)

    def _delete(self, folder: str) -> None:
        del self._user_counts[folder]
        delete = functools.partial(shutil.rmtree, folder, ignore_errors=True)
        self._last_deletion = self._disk.submit(delete, DELETE_TIMEOUT)
