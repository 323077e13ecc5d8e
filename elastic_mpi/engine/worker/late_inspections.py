"""Inspects a result before its first use, if that was put off when its task ended.

Until a task or another process has had a value, nothing can tell it from one that is computed anew.
So its checksum is needed only then, and a result that is never used costs its task nothing.
"""

from __future__ import annotations

import asyncio
from collections.abc import Iterable

from dask.typing import Key
from distributed import Worker

from elastic_mpi.engine.wire import TaskReport
from elastic_mpi.engine.worker.inspecting import FindLocal, inspect

RETRY_AFTER = 0.2


class LateInspections:
    def __init__(self, worker: Worker) -> None:
        self._worker = worker
        self._due: dict[Key, FindLocal] = {}

    def put_off(self, key: Key, find_local: FindLocal) -> None:
        self._due[key] = find_local

    def forget(self, key: Key) -> None:
        self._due.pop(key, None)

    def forget_released(self) -> None:
        tasks = self._worker.state.tasks
        for key in [key for key in list(self._due) if key not in tasks]:
            self.forget(key)

    def due_among(self, keys: Iterable[Key]) -> list[Key]:
        held = self._worker.data
        return [key for key in keys if key in self._due and key in held] if self._due else []

    def finder_for(self, key: Key) -> FindLocal | None:
        return self._due.get(key)

    async def before_use(self, keys: Iterable[Key]) -> None:
        """Return once the coordinator knows the checksums of these results."""
        if due := self.due_among(keys):
            held = {key: (self._worker.data[key], self._due[key]) for key in due}
            await self.tell(await asyncio.to_thread(lambda: {k: inspect(*held[k]) for k in held}))

    async def tell(self, reports: dict[Key, TaskReport]) -> None:
        """Send the reports of those results that had none. A new coordinator may need a while."""
        worker = self._worker
        while due := {key: reports[key] for key in self.due_among(reports)}:
            taken = await worker.scheduler.results_inspected(worker=worker.address, reports=due)
            for key in taken:
                self.forget(key)
            if len(taken) < len(due):
                await asyncio.sleep(RETRY_AFTER)
