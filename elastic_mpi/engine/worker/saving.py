"""Copies a worker's results out of its section, before any task can change them in place."""

from __future__ import annotations

import asyncio
import concurrent.futures
import time
from collections.abc import Collection, Iterable, Sequence
from typing import Any

from dask.typing import Key
from distributed import Worker
from distributed.sizeof import safe_sizeof

from elastic_mpi.core.results.cost import SMALL, RecomputeCost, timeout_for
from elastic_mpi.engine.comm.calls import RetryingCalls
from elastic_mpi.engine.compat.logs import dask_log_muted
from elastic_mpi.engine.packing import pack_value, size_of
from elastic_mpi.engine.wire import RunOptions, TaskReport
from elastic_mpi.engine.worker.folder import FolderAccess
from elastic_mpi.engine.worker.inspecting import inspect, inspect_shallowly
from elastic_mpi.runtime.disk_threads import ends_within
from elastic_mpi.site.jobs.local_folders import LocalFolders
from elastic_mpi.store.results.records import Frame

# A task's end waits this long for its file, or for this share of its own time if that is more.
MIN_WRITE_WAIT = 1.0
WAIT_SHARE = 0.1

Write = concurrent.futures.Future[TaskReport]


class Saver:
    """Makes the copies of one worker's results."""

    def __init__(
        self, worker: Worker, calls: RetryingCalls, folder: FolderAccess, local: LocalFolders
    ) -> None:
        self._calls = calls
        self._local = local
        self._worker = worker
        self._folder = folder
        self._loop = asyncio.get_running_loop()
        self._writes: dict[Key, Write] = {}  # These writes have outlasted their task.
        # The tasks that use each of these results wait until the given time.
        self._awaited: dict[Key, float] = {}

    def inspect_and_save(
        self, key: Key, result: Any, options: RunOptions, cost: RecomputeCost, seconds: float
    ) -> TaskReport:
        """Inspect a new result, and copy it if that is worth the cost.

        Call this on the task's thread, so that it is done before the next task takes the GIL.
        """
        self._writes.pop(key, None)
        needs_copy = cost.worth_a_copy(seconds, safe_sizeof(result))

        def find_local(data: bytes) -> bytes | None:
            passed_on = (path for path in options.local_paths if path in data)
            return self._local.named_in(data) or next(passed_on, None)

        report = (inspect if needs_copy or options.needs_checksum else inspect_shallowly)(
            result, find_local
        )
        if not needs_copy or _is_tied(report):
            return report
        if not options.needs_checksum:
            report.pop("checksum", None)
        return report | self.copy(key, result, options, cost, seconds)

    def copy(
        self, key: Key, result: Any, options: RunOptions, cost: RecomputeCost, seconds: float
    ) -> TaskReport:
        """Put a small result in the report, or write a large one to a file."""
        nbytes = safe_sizeof(result)
        if nbytes > SMALL and (nbytes > options.room or not self._may_write()):
            return {"unsaved": True}
        report, frames = self._pack(result)
        if report:
            return report
        size = size_of(frames)  # This may be more than `nbytes`, as sizeof ignores attributes.
        if not cost.worth_a_copy(seconds, size):
            return {"size": size}
        if self._may_write():
            write = self._write(key, frames)
            if concurrent.futures.wait([write], max(MIN_WRITE_WAIT, WAIT_SHARE * seconds)).done:
                return {**write.result(), "unsaved": True}
            self._writes[key] = write
        return {"size": size, "unsaved": True}

    async def save_results(self, keys: Collection[Key]) -> dict[Key, TaskReport]:
        """Copy the results that the coordinator wants to keep after all."""
        answers: dict[Key, TaskReport] = {}
        for key in keys:
            write = self._writes.get(key)
            if write is None:
                if key not in self._worker.data:
                    continue
                report, frames = await self._pack_in_background(self._worker.data[key])
                if report:
                    answers[key] = report
                    continue
                write = self._write(key, frames)
                self._writes[key] = write
            ts = self._worker.state.tasks.get(key)
            timeout = 0 if self._folder.stalled else timeout_for((ts and ts.nbytes) or 0)
            if write.done() or await ends_within(asyncio.wrap_future(write), timeout):
                self._writes.pop(key, None)
                answers[key] = write.result()
            else:
                answers[key] = {"stalled": True}
        return answers

    def on_new_coordinator(self) -> None:
        """Forget the files that the last coordinator has granted, as the new one knows none."""
        self._writes.clear()
        self._awaited.clear()

    def hold_users(self, key: Key, seconds: float) -> None:
        """Hold back the tasks that use a result for so long. Zero releases them."""
        if seconds:
            self._awaited[key] = time.monotonic() + seconds
        else:
            self._awaited.pop(key, None)

    def is_awaited(self, inputs: Iterable[Key]) -> bool:
        if not self._awaited:
            return False
        now = time.monotonic()
        return any(self._awaited.get(key, 0.0) > now for key in inputs)

    def on_use(self, inputs: Iterable[Key]) -> None:
        """Disown the unfinished files of a task's inputs, which could get the task's changes."""
        for key in inputs if self._writes else ():
            if (write := self._writes.get(key)) and not write.done():
                self._writes.pop(key, None)

    def _may_write(self) -> bool:
        """Return whether to write now. If the disk is behind, the coordinator asks later."""
        writes = self._writes
        tasks = self._worker.state.tasks
        for key in [key for key in list(writes) if key not in tasks]:
            writes.pop(key, None)
        behind = sum(not write.done() for write in list(writes.values()))
        return self._calls.is_open and behind < self._worker.state.nthreads

    def _write(self, key: Key, frames: Sequence[Frame]) -> Write:
        async def reserve(size: int) -> Any:
            worker = self._worker
            try:
                return await worker.scheduler.reserve_result(
                    key=key, worker=worker.address, size=size
                )
            except (OSError, RuntimeError):  # The worker is closing, or has closed its connections.
                return None

        writing = self._folder.write("result", key, frames, reserve)
        return asyncio.run_coroutine_threadsafe(writing, self._loop)

    async def _pack_in_background(self, result: Any) -> tuple[TaskReport, Sequence[Frame]]:
        if safe_sizeof(result) <= SMALL:
            return self._inspect_and_pack(result)
        return await asyncio.to_thread(self._inspect_and_pack, result)

    def _inspect_and_pack(self, result: Any) -> tuple[TaskReport, Sequence[Frame]]:
        report = inspect(result, self._local.named_in)
        return (report, ()) if _is_tied(report) else self._pack(result)

    def _pack(self, result: Any) -> tuple[TaskReport, Sequence[Frame]]:
        """Return either a final report or the frames for a file."""
        token = dask_log_muted.set(True)
        try:
            frames = pack_value(result)
        except Exception as error:
            return {"unpicklable": str(error.__cause__ or error)[:300]}, ()
        finally:
            dask_log_muted.reset(token)
        if size_of(frames) > SMALL:
            return {}, frames
        return {"copy": list(map(bytes, frames))}, ()


def _is_tied(report: TaskReport) -> bool:
    """Return whether a result depends on its worker, so that a copy would load but be useless."""
    return "local" in report or "bound" in report
