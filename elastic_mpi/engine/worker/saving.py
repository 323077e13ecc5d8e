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
from elastic_mpi.engine.carried import dask_log_muted
from elastic_mpi.engine.comm.calls import PatientCalls
from elastic_mpi.engine.packing import pack_value, size_of
from elastic_mpi.engine.wire import RunOptions, TaskReport
from elastic_mpi.engine.worker.folder import Folder
from elastic_mpi.engine.worker.inspecting import glance_at, inspect
from elastic_mpi.runtime.disk_threads import ends_within
from elastic_mpi.site.jobs.local_folders import LocalFolders
from elastic_mpi.store.results.records import Frame

# A task's end waits this long for its file, or for this share of its own time if that is more.
BRIEF, SHARE = 1.0, 0.1

Write = concurrent.futures.Future[TaskReport]


class Saver:
    def __init__(
        self, worker: Worker, calls: PatientCalls, folder: Folder, local: LocalFolders
    ) -> None:
        self._calls, self._local = calls, local
        self._worker, self._folder, self._loop = worker, folder, asyncio.get_running_loop()
        self._writes: dict[Key, Write] = {}  # that outlasted their task's end
        self._awaited: dict[Key, float] = {}  # results whose users wait, and until when

    def secure(
        self, key: Key, result: Any, terms: RunOptions, stakes: RecomputeCost, seconds: float
    ) -> TaskReport:
        """Call this on the task's thread, so that it is done before the next task takes the GIL."""
        self._writes.pop(key, None)
        is_worth = stakes.worth_a_copy(seconds, safe_sizeof(result))

        def find_local(data: bytes) -> bytes | None:
            passed_on = (path for path in terms.local_paths if path in data)
            return self._local.named_in(data) or next(passed_on, None)

        notes = (inspect if is_worth or terms.needs_checksum else glance_at)(result, find_local)
        if not is_worth or _is_tied(notes):
            return notes
        if not terms.needs_checksum:
            notes.pop("checksum", None)
        return notes | self.copy(key, result, terms, stakes, seconds)

    def copy(
        self, key: Key, result: Any, terms: RunOptions, stakes: RecomputeCost, seconds: float
    ) -> TaskReport:
        nbytes = safe_sizeof(result)
        if nbytes > SMALL and (nbytes > terms.room or not self._may_write()):
            return {"unsaved": True}
        notes, frames = self._pack(result)
        if notes or not stakes.worth_a_copy(seconds, size := size_of(frames)):
            return notes or {"size": size}  # sizeof does not look inside objects
        if self._may_write():
            write = self._write(key, frames)
            if concurrent.futures.wait([write], max(BRIEF, SHARE * seconds)).done:
                return {**write.result(), "unsaved": True}
            self._writes[key] = write
        return {"size": size, "unsaved": True}

    async def save_results(self, keys: Collection[Key]) -> dict[Key, TaskReport]:
        """For the coordinator, which wants copies of these after all."""
        answers: dict[Key, TaskReport] = {}
        for key in keys:
            if (write := self._writes.get(key)) is None:
                if key not in self._worker.data:
                    continue
                notes, frames = await self._pack_off_the_loop(self._worker.data[key])
                if notes:
                    answers[key] = notes
                    continue
                write = self._writes[key] = self._write(key, frames)
            ts = self._worker.state.tasks.get(key)
            patience = 0 if self._folder.stalled else timeout_for((ts and ts.nbytes) or 0)
            if write.done() or await ends_within(asyncio.wrap_future(write), patience):
                self._writes.pop(key, None)
                answers[key] = write.result()
            else:
                answers[key] = {"stalled": True}
        return answers

    def coordinator_changed(self) -> None:
        """The new one does not know the files that the last has granted."""
        self._writes.clear()
        self._awaited.clear()

    def saving(self, key: Key, seconds: float) -> None:
        if seconds:
            self._awaited[key] = time.monotonic() + seconds
        else:
            self._awaited.pop(key, None)

    def holds_back(self, inputs: Iterable[Key]) -> bool:
        if not self._awaited:
            return False
        now = time.monotonic()
        return any(self._awaited.get(key, 0.0) > now for key in inputs)

    def will_be_used(self, inputs: Iterable[Key]) -> None:
        """A file that is still being written could get the task's changes."""
        for key in inputs if self._writes else ():
            if (write := self._writes.get(key)) and not write.done():
                self._writes.pop(key, None)

    def _may_write(self) -> bool:
        """Not if the disk is behind. The coordinator will ask for the result when it has time."""
        writes, tasks = self._writes, self._worker.state.tasks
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
            except (OSError, RuntimeError):  # the worker is closing, or has closed its connections
                return None

        writing = self._folder.write("result", key, frames, reserve)
        return asyncio.run_coroutine_threadsafe(writing, self._loop)

    async def _pack_off_the_loop(self, result: Any) -> tuple[TaskReport, Sequence[Frame]]:
        if safe_sizeof(result) <= SMALL:
            return self._inspect_and_pack(result)
        return await asyncio.to_thread(self._inspect_and_pack, result)

    def _inspect_and_pack(self, result: Any) -> tuple[TaskReport, Sequence[Frame]]:
        notes = inspect(result, self._local.named_in)
        return (notes, ()) if _is_tied(notes) else self._pack(result)

    def _pack(self, result: Any) -> tuple[TaskReport, Sequence[Frame]]:
        """Notes that settle the matter, or else the frames for a file."""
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


def _is_tied(notes: TaskReport) -> bool:
    """A copy of such a result would load, and then be of no use."""
    return "local" in notes or "bound" in notes
